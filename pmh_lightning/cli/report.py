"""``pmh report``."""

from pathlib import Path
from typing import get_args

from pmh_lightning.cli.parser import Parser
from pmh_lightning.diagnosis import Diagnosis
from pmh_lightning.diagnosis import report as diagnosis_report
from pmh_lightning.diagnosis.result import FILE_NAME as DIAGNOSIS
from pmh_lightning.errors import PMHError
from pmh_lightning.report.page import FigureFormat, TableFormat
from pmh_lightning.study import StudyResult
from pmh_lightning.study.result import FILE_NAME as STUDY
from pmh_lightning.study.showing import report as study_report


def run(command: str, arguments: list[str]) -> None:
    parser = Parser(
        prog="pmh report", description="Writes report.html again, and can save its figures and tables as files."
    )
    parser.add_argument("folder", help="The folder of a study or of a diagnosis.")
    parser.add_argument(
        "--figures",
        type=str.lower,
        choices=get_args(FigureFormat),
        help="Save the figures in this format, in FOLDER/figures.",
    )
    parser.add_argument(
        "--tables",
        type=str.lower,
        choices=get_args(TableFormat),
        help="Save the tables in this format, in FOLDER/tables.",
    )
    given = parser.parse_args(arguments)
    folder = Path(given.folder).expanduser()
    if (folder / STUDY).exists():
        page = study_report.page_of(StudyResult.load(folder), folder)
    elif (folder / DIAGNOSIS).exists():
        page = diagnosis_report.page_of(Diagnosis.load(folder))
    else:
        raise PMHError(
            f"{folder} holds neither {STUDY} nor {DIAGNOSIS}. Give the `--out` folder of a study or a diagnosis."
        )
    page.write_html(folder / "report.html")
    for path in (folder / "report.html", *page.export(folder, given.figures, given.tables)):
        print(f"Wrote {path}")
