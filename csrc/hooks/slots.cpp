#include "hooks/slots.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <span>
#include <system_error>
#include <utility>
#include <vector>

namespace vprof {
namespace {

struct Library {
  std::string path;
  uintptr_t base;
  std::span<const ElfW(Phdr)> segments;
};

bool is_function_slot(const ElfW(Rela) & relocation) {
  const auto type = ELF64_R_TYPE(relocation.r_info);
#if defined(__x86_64__)
  return type == R_X86_64_JUMP_SLOT || type == R_X86_64_GLOB_DAT;
#elif defined(__aarch64__)
  return type == R_AARCH64_JUMP_SLOT || type == R_AARCH64_GLOB_DAT;
#else
#error "torch_vprof records on x86-64 and AArch64"
#endif
}

void store_in_slot(const Library& library, uintptr_t slot, void* function) {
  const uintptr_t page_size = sysconf(_SC_PAGESIZE);
  auto page_of = [&](uintptr_t address) { return address & ~(page_size - 1); };
  bool read_only = false;
  for (const auto& segment : library.segments) {
    // The loader protects whole pages only, so the tail of this segment stays writable.
    const uintptr_t begin = library.base + segment.p_vaddr;
    read_only |=
        segment.p_type == PT_GNU_RELRO && slot >= page_of(begin) && slot < page_of(begin + segment.p_memsz);
  }
  void* page = reinterpret_cast<void*>(page_of(slot));
  if (read_only && mprotect(page, page_size, PROT_READ | PROT_WRITE) != 0) {
    // Calls through this slot would go unseen, and findings would be missed with nothing said.
    throw std::system_error(errno, std::generic_category(), "cannot redirect a call in " + library.path);
  }
  __atomic_store_n(reinterpret_cast<void**>(slot), function, __ATOMIC_RELEASE);
  if (read_only) {
    mprotect(page, page_size, PROT_READ);
  }
}

class DynamicSection {
 public:
  explicit DynamicSection(const Library& library) : base_(library.base) {
    for (const auto& segment : library.segments) {
      if (segment.p_type == PT_DYNAMIC) {
        entries_ = reinterpret_cast<const ElfW(Dyn)*>(base_ + segment.p_vaddr);
      }
    }
  }

  uintptr_t value(int64_t tag) const {
    for (auto* entry = entries_; entry && entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == tag) {
        return entry->d_un.d_val;
      }
    }
    return 0;
  }

  // Some loaders relocate these addresses in place and some do not.
  template <typename T>
  const T* table(int64_t tag) const {
    const uintptr_t address = value(tag);
    return reinterpret_cast<const T*>(address != 0 && address < base_ ? base_ + address : address);
  }

  std::span<const ElfW(Rela)> relocations(int64_t tag, int64_t size_tag) const {
    return {table<ElfW(Rela)>(tag), value(size_tag) / sizeof(ElfW(Rela))};
  }

 private:
  uintptr_t base_;
  const ElfW(Dyn) * entries_ = nullptr;
};

bool matches(std::string_view name, std::string_view prefix) {
  return prefix.ends_with('$') ? name == prefix.substr(0, prefix.size() - 1) : name.starts_with(prefix);
}

void patch_library(const Library& library, void* handle, std::span<Redirect> redirects) {
  const DynamicSection dynamic(library);
  const auto* symbols = dynamic.table<ElfW(Sym)>(DT_SYMTAB);
  const auto* names = dynamic.table<char>(DT_STRTAB);
  // PyPI's wheels call through DT_JMPREL, conda-forge's builds through DT_RELA.
  for (auto table : {dynamic.relocations(DT_JMPREL, DT_PLTRELSZ), dynamic.relocations(DT_RELA, DT_RELASZ)}) {
    for (const auto& relocation : table) {
      if (!is_function_slot(relocation)) {
        continue;
      }
      const std::string_view name = names + symbols[ELF64_R_SYM(relocation.r_info)].st_name;
      for (Redirect& redirect : redirects) {
        if (redirect.symbol.empty() && matches(name, redirect.prefix)) {
          // The slot itself may still point at the lazy resolver.
          *redirect.original = dlsym(handle, name.data());
          redirect.symbol = *redirect.original ? name : "";
        }
        if (!name.empty() && name == redirect.symbol &&
            library.path.find(redirect.caller) != std::string::npos) {
          store_in_slot(library, library.base + relocation.r_offset, redirect.replacement);
        }
      }
    }
  }
}

unsigned long long libraries_ever_loaded() {
  unsigned long long count = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* out) {
        *static_cast<unsigned long long*>(out) = info->dlpi_adds;
        return 1;
      },
      &count);
  return count;
}

std::vector<Library> loaded_libraries() {
  std::vector<Library> libraries;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* out) {
        static_cast<std::vector<Library>*>(out)->push_back(
            {info->dlpi_name, info->dlpi_addr, {info->dlpi_phdr, info->dlpi_phnum}});
        return 0;
      },
      &libraries);
  return libraries;
}

}  // namespace

void Redirects::patch_new_libraries() {
  const auto loaded = libraries_ever_loaded();
  if (std::exchange(scanned_at, loaded) == loaded) {
    return;
  }
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&loaded_libraries), &self);
  for (const Library& library : loaded_libraries()) {
    if (library.path.empty() || library.base == reinterpret_cast<uintptr_t>(self.dli_fbase) ||
        !scanned.emplace(library.base, library.path).second) {
      continue;
    }
    // The handle keeps the library mapped while it is read.
    if (void* handle = dlopen(library.path.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
      if (link_map* map; dlinfo(handle, RTLD_DI_LINKMAP, &map) == 0 && map->l_addr == library.base) {
        patch_library(library, handle, all);
      }
      dlclose(handle);
    }
  }
}

}  // namespace vprof
