"""``pmh export``."""

from pmh_lightning.cli.parser import Parser
from pmh_lightning.study import export


def run(command: str, arguments: list[str]) -> None:
    parser = Parser(
        prog="pmh export",
        description="Writes a study's recommended model. The model of two tables or two image folders stands alone, "
        "for `pmh predict`. Any other is written as a config and its weights.",
    )
    parser.add_argument("folder", help="The folder of the finished study.")
    parser.add_argument("--out", required=True, help="The folder to write the model into.")
    parser.add_argument(
        "--arm", type=str.lower, help="The arm to take the model from. By default it is the recommended one."
    )
    parser.add_argument("--onnx", action="store_true", help="Write the model as model.onnx too.")
    given = parser.parse_args(arguments)
    export(given.folder, given.out, given.arm, onnx=given.onnx)
