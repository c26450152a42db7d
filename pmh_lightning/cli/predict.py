"""``pmh predict MODEL [DATA]``. A model that stands alone is run here, without the seconds that Lightning takes."""

import sys
import warnings
from pathlib import Path

from pmh_lightning.cli.parser import Parser
from pmh_lightning.cli.prediction_files import add_output_options, csv_path, write_csv
from pmh_lightning.errors import DataWarning


def run(command: str, arguments: list[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help") or Path(arguments[0], "model.json").expanduser().exists():
        _predict_alone(arguments)
    else:
        from pmh_lightning.cli.predict_task import PredictCLI

        PredictCLI([command, *arguments])


def _predict_alone(arguments: list[str]) -> None:
    given = _parser().parse_args(arguments)
    from pmh_lightning.serving import load_model

    model, out = load_model(given.model), csv_path(given.out, given.data)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        table = model.predict(given.data, id=given.id, decimal=given.decimal)
    for warning in caught:
        print(f"pmh: {warning.message}", file=sys.stderr)
    columns = {name: column.astype("string").fillna("").tolist() for name, column in table.items()}
    write_csv(out, columns, overwrite=given.overwrite)


def _parser() -> Parser:
    parser = Parser(
        prog="pmh predict",
        description="Writes an exported model's prediction for each row of a table, or for each image in a folder.",
        epilog="An export of a config and weights needs no data, and takes the options of its task, as `pmh test` "
        "does. So does a task or a config in the model's place, with `--ckpt_path`.",
    )
    parser.add_argument("model", help="The folder that `pmh export` wrote.")
    parser.add_argument("data", help="The data to predict: a table, a folder of images, or one image.")
    add_output_options(parser)
    parser.add_argument("--id", help="The column that names each row. By default it is the one that did in training.")
    parser.add_argument(
        "--decimal", choices=[".", ","], help="The decimal mark of the table's numbers, if they leave it in doubt."
    )
    return parser
