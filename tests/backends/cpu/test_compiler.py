"""Building the CPU kernels, and doing without them."""

import ctypes
import shlex
import shutil
import subprocess
import tempfile
import warnings

import pytest
import torch
from operands import BF16, assert_linear_contract, assert_same_bytes, each, random_floats, random_fp4

from fp4kit import dequantize, explain, linear, quantize, reference, use_backend
from fp4kit.backends.common import abi
from fp4kit.backends.cpu import compiler, structs, variants
from fp4kit.dispatch import plan_cache, selftest

pytestmark = pytest.mark.skipif("config.getoption('--simulate')", reason="the CPU stands in for a GPU")


@pytest.fixture(autouse=True)
def restart(monkeypatch, tmp_path):
    """Starts with an empty cache. Calling it forgets all that a process knows."""

    def forget():
        monkeypatch.setattr(compiler, "_libraries", {})
        monkeypatch.setattr(compiler, "_unbuildable", set())
        for dispatcher in plan_cache.ALL:
            monkeypatch.setattr(dispatcher, "_plans", {})

    monkeypatch.setenv("FP4KIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)
    forget()
    return forget


def check_dequantize():
    """Checks that the C kernels run, with dequantize because it compiles quickly."""
    q = random_fp4("nvfp4", (8, 64), "cpu")
    assert_same_bytes(dequantize(q), reference.dequantize(q))
    assert all(not isinstance(library, str) for library in compiler._libraries.values())
    assert compiler._libraries


@each(
    "variable value cause",
    [
        ("PATH", "", "none of cc, gcc, clang is on the PATH"),
        ("CC", "no-such-cc -O3", "CC names no-such-cc, which is no program"),
        ("CC", "false", "false could not compile"),
        ("CC", "true", "true could not compile"),
        ("CC", "cc --no-such-flag", "cc could not compile"),
        ("CC", 'cc "', "is no command"),
    ],
)
def test_without_a_working_compiler_one_warning_and_the_reference(
    monkeypatch, tmp_path, variable, value, cause
):
    monkeypatch.setenv(variable, value)
    x, w = random_floats((3, 64), BF16, "cpu"), random_fp4("nvfp4", (8, 64), "cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_linear_contract(linear(x, w), x, w)
        assert_linear_contract(linear(x[:1], w), x[:1], w)
        assert_same_bytes(dequantize(quantize(x)), reference.dequantize(reference.quantize(x)))
    (warning,) = caught
    assert warning.category is RuntimeWarning
    assert "GCC or Clang" in str(warning.message)
    assert cause in str(warning.message)
    explanation = explain(x, w)
    assert explanation.backend == "reference"
    assert cause in explanation.reason
    assert not list(tmp_path.glob("cache/*"))


def test_the_forced_reference_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with use_backend("reference"):
        quantize(torch.ones(16))
    assert not compiler._libraries


def test_a_filled_cache_needs_no_compiler(monkeypatch, restart):
    check_dequantize()
    restart()
    monkeypatch.setenv("PATH", "")
    check_dequantize()


def test_a_damaged_entry_is_compiled_again(tmp_path, restart):
    check_dequantize()
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:5000])
    restart()
    check_dequantize()


def test_each_instruction_set_has_its_own_entry(tmp_path):
    for variant in variants.available():
        compiler.library("dequantize", variant)
    names = sorted(entry.name.split("-")[1] for entry in (tmp_path / "cache").iterdir())
    assert names == sorted(variant.name for variant in variants.available())


def test_code_for_this_very_cpu_is_not_shared_with_another(monkeypatch, tmp_path, restart):
    monkeypatch.setenv("CC", "cc -mtune=native")
    check_dequantize()
    restart()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "another"})
    check_dequantize()
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_a_user_without_a_home_folder(monkeypatch):
    monkeypatch.setenv("FP4KIT_CACHE_DIR", "~no-such-user/cache")
    with pytest.warns(RuntimeWarning, match="no home folder"):
        check_dequantize()


def test_odd_paths_stay_paths_and_nothing_is_left_behind(monkeypatch, tmp_path):
    folder = tmp_path / "a b;$(c) 'é'"
    folder.mkdir()
    (folder / "my cc").symlink_to(shutil.which("cc"))
    monkeypatch.setenv("CC", shlex.join([str(folder / "my cc"), "-g"]))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    check_dequantize()
    assert [path.name for path in folder.iterdir()] == ["my cc"]


def test_harmful_flags_in_cc_are_undone(monkeypatch):
    monkeypatch.setenv(
        "CC", "cc -Ofast -ffast-math -funsafe-math-optimizations -ffp-contract=fast -fvisibility=hidden"
    )
    x = torch.randn(64, 256) * 2.0 ** torch.linspace(-140, 20, 64)[:, None]
    x[3, 3], x[9, 40] = torch.nan, torch.inf
    assert_same_bytes(quantize(x, rule="mse"), reference.quantize(x, rule="mse"))
    assert torch.tensor(2.0**-126) / 4 > 0, "loading the library made the process flush subnormals"


def test_a_wrong_kernel_is_caught_on_a_cpu_that_we_have_not_run(monkeypatch):
    sources = compiler._sources()
    broken = sources["decode.h"].replace(b") * 256;", b") * 128;")
    assert broken != sources["decode.h"]
    monkeypatch.setattr(compiler, "_sources", lambda: sources | {"decode.h": broken})
    monkeypatch.setattr(variants, "is_proven", lambda: False)
    monkeypatch.setattr(selftest, "_failures", {})
    monkeypatch.setattr(selftest, "_passes", set())
    q = random_fp4("nvfp4", (8, 64), "cpu")
    with pytest.warns(RuntimeWarning, match="cpu dequantize kernel failed its self-test on this .* CPU"):
        assert_same_bytes(dequantize(q), reference.dequantize(q))


@each(
    "machine capability names",
    [
        ("x86_64", "AVX512", "avx512 avx2 portable"),
        ("x86_64", "AVX2", "avx2 portable"),
        ("x86_64", "DEFAULT", "portable"),
        ("aarch64", "SVE256", "neon portable"),
        ("arm64", "DEFAULT", "neon portable"),
        ("ppc64le", "VSX", "portable"),
    ],
)
def test_the_instruction_sets_of_each_cpu(monkeypatch, machine, capability, names):
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert [variant.name for variant in variants.available()] == names.split()
    assert variants.is_proven() == (machine == "x86_64")


@each(
    "capability features permitted best",
    [
        ("AVX512", "avx512_bf16 amx_tile amx_bf16", True, "amx"),
        ("AVX512", "avx512_bf16 amx_tile amx_bf16", False, "avx512_bf16"),
        ("AVX512", "avx512_bf16 amx_tile", True, "avx512_bf16"),
        ("AVX512", "avx512_bf16", True, "avx512_bf16"),
        ("AVX2", "avx512_bf16 amx_tile amx_bf16", True, "avx2"),
        ("DEFAULT", "avx512_bf16 amx_tile amx_bf16", True, "portable"),
    ],
)
def test_the_bf16_units_of_each_cpu(monkeypatch, capability, features, permitted, best):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True))
    monkeypatch.setattr(variants, "_request_amx", lambda: permitted)
    assert variants.available()[0].name == best


@each("cpu_name name", [("AMD EPYC", "avx512_bf16"), ("Intel Xeon", "avx512")])
def test_only_amd_chooses_avx512_bf16(monkeypatch, cpu_name, name):
    monkeypatch.setattr(variants, "available", lambda: (variants.AVX512_BF16, variants.AVX512))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": cpu_name})
    assert variants.chosen.__wrapped__().name == name


@each("name", ["gcc", "clang"])
def test_the_sources_compile_without_warnings(name, tmp_path):
    if not shutil.which(name):
        pytest.skip(f"needs {name}")
    compiler.write_sources(tmp_path)
    bf16_gemm = tmp_path / "bf16_gemm.c"
    builds = [(variant, set(tmp_path.glob("*.c")) - {bf16_gemm}) for variant in variants.available()]
    if variants.is_proven():
        builds += [(own.using(own.bf16_unit), {bf16_gemm}) for own in (variants.AMX, variants.AVX512_BF16)]
    for variant, files in builds:
        checks = ["-std=gnu11", "-fsyntax-only", "-Wall", "-Werror", *variant.flags]
        subprocess.run([name, *checks, *files], check=True)


def test_python_and_c_agree_on_the_structures(tmp_path):
    shared = abi.Strided, abi.Operand, abi.Projection, abi.Gating, abi.LinearArgs
    names_by_file = {
        "linear.c": {structs.Linear: "Arguments"} | {structure: structure.__name__ for structure in shared},
        "grouped.c": {structs.Grouped: "Arguments"},
        "panels.c": {structs.Pack: "PackArguments", structs.Epilogue: "EpilogueArguments"},
        "quantize.c": {structs.Quantization: "Arguments", abi.Extent: "Extent"},
        "dequantize.c": {structs.Dequantization: "Arguments"},
        "moe_permute.c": {
            abi.Routing: "Routing",
            structs.CopiedRows: "CopiedRows",
            structs.Permute: "PermuteArguments",
            structs.Unpermute: "UnpermuteArguments",
        },
    }
    flags = {"bf16_gemm.c": variants.AMX.using(variants.AMX.bf16_unit).flags}
    if variants.is_proven():
        names_by_file["bf16_gemm.c"] = {structs.Bf16Gemm: "Arguments"}

    def in_c(structure, field):
        """Python spells out the epilogue's tile, since each call sets its fields."""
        return f"tile.{field}" if structure is structs.Epilogue and field not in ("linear", "acc") else field

    compiler.write_sources(tmp_path)
    for file, names in names_by_file.items():
        claims = [f"sizeof({name}) == {ctypes.sizeof(structure)}" for structure, name in names.items()]
        claims += [
            f"__builtin_offsetof({name}, {in_c(structure, field)}) == {getattr(structure, field).offset}"
            for structure, name in names.items()
            for field, _ in structure._fields_
        ]
        with (tmp_path / file).open("a") as source:
            source.writelines(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
        checks = "-std=gnu11", "-fsyntax-only", *flags.get(file, ())
        subprocess.run([*compiler._compiler(), *checks, tmp_path / file], check=True)
