"""Which source files `vprof fix` changes, and what it keeps of them."""

import codecs
import os

import pytest

from support.fixing import RESIDUAL, apply_patch, fix, program
from support.processes import script
from torch_vprof.analysis.fixes.patch import Change
from torch_vprof.verifying.files import write
from torch_vprof.verifying.installed import path_in_package


@pytest.mark.parametrize("linked", [False, True])
def test_an_installed_library_gets_a_diff_and_is_never_written(linked, tmp_path):
    package = tmp_path / "venv" / "site-packages" / "blocks"
    package.mkdir(parents=True)
    code = "def score(x):\n    y = x.exp()\n    y += 1\n    return y\n"
    library = script(tmp_path if linked else package, code, "__init__.py")
    if linked:
        (package / "__init__.py").symlink_to(library)
    source = program(
        tmp_path,
        f"""
        import sys
        sys.path.append({str(package.parent)!r})
        from blocks import score
        score(torch.randn(3, requires_grad=True)).square().sum().backward()
        """,
    )
    result = fix(tmp_path, "--apply")
    assert result.returncode == 0, result.stdout + result.stderr
    assert library.read_text() == code and "saved_tensors_hooks" in source.read_text()
    assert "--- a/blocks/__init__.py" in result.text and "+ y = y + 1" in result.edits
    assert "`vprof run --repair`" in result.text and b"__init__" not in (tmp_path / "fix.patch").read_bytes()


@pytest.mark.parametrize(
    ("file", "others", "in_package"),
    [
        ("target/a/b.py", {"target/a-1.dist-info/RECORD": "a/b.py,,\n"}, "a/b.py"),
        ("target/a/b.py", {"target/other-1.dist-info/top_level.txt": "a\n"}, "a/b.py"),
        ("target/a.py", {"target/a-1.egg-info/installed-files.txt": "../a.py\n"}, "a.py"),
        ("eggs/a-1-py3.11.egg/a/b.py", {}, "a/b.py"),
        (".local/lib/python3.11/site-packages/a.py", {}, "a.py"),
        ("conda/bin/train", {"conda/conda-meta/history": ""}, "bin/train"),
        (".cache/torch/hub/a_main/hubconf.py", {}, "a_main/hubconf.py"),
        ("weights/hub/a_main/hubconf.py", {"weights/hub/trusted_list": ""}, "a_main/hubconf.py"),
        ("weights/models--a--b/snapshots/1/net.py", {}, "snapshots/1/net.py"),
        ("project/train.py", {"project/a-1.dist-info/RECORD": "a/b.py,,\n"}, None),
        ("project/a/b.py", {"project/a.egg-info/SOURCES.txt": "a/b.py\n"}, None),
        ("project/a/b.py", {"project/a-1.dist-info/RECORD": "__editable__.a-1.pth,,\n"}, None),
        ("project/train.py", {"project/pyvenv.cfg": ""}, None),
    ],
)
def test_what_counts_as_installed(file, others, in_package, tmp_path):
    for name, text in {file: "", **others}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert path_in_package(str(tmp_path / file)) == in_package


def test_a_file_that_changes_meanwhile_is_refused(tmp_path):
    source = program(tmp_path, RESIDUAL, "open(__file__, 'a').write('# edited\\n')")
    result = fix(tmp_path, "--apply")
    assert (result.returncode, result.edits) == (2, [])
    assert "train.py has changed since it was recorded" in result.stderr
    assert "x += layer(x)" in source.read_text()


def test_files_keep_their_encoding_line_ends_and_mode(tmp_path):
    block = "def block(layer, x):\n\tx = x.exp()\n\tnote = 'größe'; x += layer.bias  # é\n\treturn x"
    sources = {
        "windows": codecs.BOM_UTF8 + block.replace("\n", "\r\n").encode(),
        "latin": f"# coding: latin-1\n{block}\n".encode("latin-1"),
        "kanji": f"# coding: shift_jis\n\f\n{block}\n".replace("größe", "表").replace("é", "").encode("sjis"),
        "with space": block.replace("\n", "\r").encode(),
    }
    for name, data in sources.items():
        (tmp_path / f"{name}.py").write_bytes(data)
    (tmp_path / "latin.py").chmod(0o750)
    program(
        tmp_path,
        f"""
        for name in {list(sources)}:
            __import__(name).block(nn.Linear(4, 4), torch.randn(4, requires_grad=True)).sum().backward()
        """,
    )

    def contents():
        return [(tmp_path / f"{name}.py").read_bytes() for name in sources]

    result = fix(tmp_path, "--apply")
    assert result.returncode == 0, result.stdout + result.stderr
    patched = [data.replace(b"x += layer", b"x = x + layer") for data in sources.values()]
    assert contents() == patched and (tmp_path / "latin.py").stat().st_mode & 0o777 == 0o750
    for name, data in sources.items():
        (tmp_path / f"{name}.py").write_bytes(data)
    apply_patch(tmp_path)
    assert contents() == patched


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_changed_file_keeps_its_owner(tmp_path):
    source = script(tmp_path, "old")
    os.chown(source, 1234, 5678)
    write([Change(str(source), source.read_bytes(), b"new")])
    assert (source.read_text(), source.stat().st_uid, source.stat().st_gid) == ("new", 1234, 5678)
