"""`gradmill plan`: what `extract` would do. It starts no Ray and writes no output."""

from gradmill.jobs.config import ExtractJob
from gradmill.jobs.launch import launch


def main(argv: list[str]) -> None:
    launch("plan", ExtractJob, show_plan, argv, example="digits")


def show_plan(job: ExtractJob) -> None:
    from gradmill.extraction.plan import plan

    planned = plan(job)
    print(planned, flush=True)
    planned.check_room()
