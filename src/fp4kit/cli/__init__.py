"""The `fp4kit` command."""

import typer

from . import bench, inspection, kernels, models

app = typer.Typer(
    help="Quantize, convert, inspect and run NVFP4 and MXFP4 models, and check and time their kernels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

app.command("quantize")(models.quantize_command)
app.command("convert")(models.convert_command)
app.command("inspect")(inspection.inspect_command)
app.command("generate")(models.generate_command)
app.command("check")(kernels.check_command)
app.command("bench")(bench.bench_command)
app.command("chart")(bench.chart_command)
app.command("compile")(kernels.compile_command)


def main() -> None:
    app(prog_name="fp4kit")
