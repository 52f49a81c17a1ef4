"""`gradmill plan`: what `extract` or `value` would do. It starts no Ray and writes no output."""

from .launch import launch
from .value import EitherJob, extractions


def main(argv: list[str]) -> None:
    launch("plan", EitherJob, show_plan, argv, example="digits")


def show_plan(job: EitherJob) -> None:
    from gradmill.extraction.plan import plan

    for extraction in filter(None, extractions(job) if job.is_valuation else [job]):
        planned = plan(extraction)
        print(planned, flush=True)
        planned.check_room()
