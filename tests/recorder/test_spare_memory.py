"""csrc/compat/memory.cpp asks a device's allocator where it can, and compiles where it cannot."""

import subprocess
import sysconfig

import pytest
import torch

from support.processes import ROOT
from torch_vprof.recording import toolchain

NO_LIMIT = 1 << 60
HEADER = "c10/core/CachingDeviceAllocator.h"
# What that header holds in older releases of torch, and in some previews of 2.10.
OLDER_HEADERS = {
    "no DeviceAllocator": "",
    "no getMemoryInfo": "namespace c10 { struct DeviceAllocator : Allocator {}; }",
}

PLAIN_ALLOCATOR = """
template <typename Base>
struct Plain : Base {
  c10::DataPtr allocate(size_t) override { return {}; }
  void copy_data(void*, const void*, size_t) const override {}
};
"""
# Device 0 has 1,000 bytes free, and 200 more in its cache than at the program's peak. Device 1 does not tell.
CACHING_ALLOCATOR = """
struct Caching : Plain<c10::DeviceAllocator> {
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.reserved_bytes[0].current = 500;
    stats.allocated_bytes[0].peak = 300;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    return device == 0 ? std::pair<size_t, size_t>(1000, 4000) : DeviceAllocator::getMemoryInfo(device);
  }
};
"""
MAIN = """
int main() {
  for (c10::Allocator* allocator : std::initializer_list<c10::Allocator*>{ALLOCATORS}) {
    c10::SetAllocator(c10::kPrivateUse1, allocator);
    for (const c10::DeviceIndex index : {0, 1}) {
      printf("%ld ", vprof::compat::spare_memory({c10::kPrivateUse1, index}));
    }
  }
}
"""


def spare_on_two_devices(folder, allocators, definitions=""):
    """Compile the real source, with the headers in `folder` in place of torch's, and run it."""
    source = folder / "main.cpp"
    # conda's torch needs its environment's libstdc++, which is newer than the system's.
    libraries = toolchain.torch_libraries(), sysconfig.get_config_var("LIBDIR")
    main = MAIN.replace("ALLOCATORS", allocators)
    source.write_text(f'#include "compat/memory.cpp"\n{PLAIN_ALLOCATOR}{definitions}{main}')
    command = [
        *toolchain.find_compiler(),
        *("-std=c++20", "-Wall", "-Wextra", "-Werror"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-I{each}" for each in (folder, ROOT / "csrc")),
        *(f"-isystem{each}" for each in toolchain.include_folders()),
        *(flag for each in libraries for flag in (f"-L{each}", f"-Wl,-rpath,{each}")),
        *(source, "-lc10", "-o", folder / "main"),
    ]
    build = subprocess.run(command, capture_output=True, text=True)
    assert build.returncode == 0, build.stderr
    return list(map(int, subprocess.check_output([folder / "main"]).split()))


@pytest.mark.parametrize("lack", OLDER_HEADERS)
def test_a_torch_that_cannot_tell_compiles_and_sets_no_limit(lack, tmp_path):
    (tmp_path / HEADER).parent.mkdir(parents=True)
    (tmp_path / HEADER).write_text(f"#include <c10/core/Allocator.h>\n{OLDER_HEADERS[lack]}\n")
    base = "c10::DeviceAllocator" if OLDER_HEADERS[lack] else "c10::Allocator"
    assert spare_on_two_devices(tmp_path, f"new Plain<{base}>") == [NO_LIMIT, NO_LIMIT]


@pytest.mark.skipif(torch.__version__ < "2.10", reason="its allocators have no getMemoryInfo")
def test_an_allocator_that_tells_of_its_memory_is_asked(tmp_path):
    spare = spare_on_two_devices(tmp_path, "new Caching, new Plain<c10::Allocator>", CACHING_ALLOCATOR)
    assert spare == [1200, NO_LIMIT, NO_LIMIT, NO_LIMIT]
