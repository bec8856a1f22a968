"""Where the embedding recipe keeps what the other has no place for."""

from pathlib import Path

CASES_PIN = Path("out/pins/cases.json")
CASES = Path("out/cases")
INTERIM_CASES = Path("out/interim_cases")
PROMPTER = Path("out/prompter")
ADAPTER = Path("out/adapter")
ADAPTER_EVALUATION = Path("out/adapter_evaluation")

EMBEDDING_CARD_TEMPLATE = Path("stages/core/templates/embedding_card.md")
EMBEDDING_REPORT_TEMPLATE = Path("stages/core/templates/embedding_report.html")
