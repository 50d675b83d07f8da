"""Sets up kernels/signs.py, which follows every NVFP4 GEMM on FP4 tensor cores. That file says why."""

from ...core.problems import Linear
from ..common import abi
from ..common.abi import Layout
from ..common.counting import ceil_div, max_m_tiles
from . import arguments
from .compiler import Kernel, constants
from .launch import Launch

BLOCK = 16
REGISTERS = 255
_GROUPED_SCAN_N = 128  # Experts are many and their rows are short, so a program scans more of them.


def repair_launch(problem: Linear, args: abi.LinearArgs) -> Launch:
    """The launch takes the GEMM's addresses, and the address of its offsets, which is 0 unless grouped."""
    if problem.grouped:
        x_programs = max_m_tiles(args.m, args.batches + 1, BLOCK)
        w_programs = min(args.batches, args.m) * ceil_div(args.n, _GROUPED_SCAN_N)
        programs = x_programs + w_programs
    else:
        programs = args.batches * programs_per_gemm(args)
    return Launch(kernel(problem.gated, problem.grouped), problem.device, programs, arguments.geometry(args))


def programs_per_gemm(args: abi.LinearArgs) -> int:
    """The programs that scan x and the weights of one GEMM that is not grouped."""
    return ceil_div(args.m, BLOCK) + ceil_div(args.n, BLOCK)


def kernel(gated: bool, grouped: bool) -> Kernel:
    values = constants(
        gated=gated, grouped=grouped, block=BLOCK, scan_n=_GROUPED_SCAN_N if grouped else BLOCK
    )
    return Kernel("signs", "repair_signs", values, registers=REGISTERS)


def can_scan(q: abi.Operand, k: int) -> bool:
    """Whether each row's scales lie in aligned words of four."""
    return bool(k % 64 == 0 and q.scale_layout != Layout.AITER and q.scales.rows_aligned(4))
