"""``pmh export``."""

import argparse

from pmh_lightning.study import export


def run(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "pmh export",
        description="Writes a study's recommended model. That of two tables or two folders stands alone, for pmh "
        "predict. Any other is a config and its weights.",
    )
    parser.add_argument("folder", help="That of a study.")
    parser.add_argument("--out", required=True, help="A folder for the model.")
    parser.add_argument("--arm", type=str.lower, help="This arm, and not the recommended one.")
    parser.add_argument("--onnx", action="store_true", help="Write it as model.onnx too.")
    given = parser.parse_args(arguments)
    export(given.folder, given.out, given.arm, onnx=given.onnx)
