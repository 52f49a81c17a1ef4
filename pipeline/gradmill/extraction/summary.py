"""What a command prints about an extraction: its plan, and its result."""

from collections.abc import Mapping

from gradmill import uris
from gradmill.errors import listed, readable
from gradmill.extraction.plan import Plan
from gradmill.status import Status
from gradmill.store.health import describe_statuses

_SHOWN_PARAMETERS = 400


def describe_parameters(plan: Plan) -> str:
    manifest = plan.manifest
    shown = manifest.layout[:_SHOWN_PARAMETERS]
    margin = max(len(entry.name) for entry in shown)
    lines = [f"Parameters: {len(manifest.layout):,}, with {sum(entry.size for entry in manifest.layout):,} numbers"]
    for entry in shown:
        aliases = f"  (also {', '.join(entry.aliases)})" if entry.aliases else ""
        lines.append(f"  {entry.name:{margin}}  {list(entry.shape)}{aliases}")
    if len(shown) < len(manifest.layout):
        lines.append(f"  and {len(manifest.layout) - len(shown):,} more")
    return "\n".join(lines)


def describe_plan(plan: Plan) -> str:
    manifest = plan.manifest
    size, free = manifest.size + plan.pending_bytes, plan.folder.free_bytes()
    lines = [
        *parameter_notes(manifest.slow_parameters, manifest.unused_parameters),
        f"Form:   {manifest.form}" + (f", {manifest.width:,} {manifest.dtype} a row" if manifest.width else ""),
        f"Rows:   {plan.rows:,}, of which {plan.pending_rows:,} to compute",
        f"Shards: {len(manifest.parts) + len(plan.pending):,}, of which {len(plan.pending):,} to compute",
        f"Output: {plan.folder}, about {readable(size)}" + ("" if free is None else f" ({readable(free)} free)"),
    ]
    if plan.obsolete:
        lines.append(f"To delete first: {listed(plan.obsolete)}")
    return "\n".join(lines)


def parameter_notes(slow: Mapping[str, str], unused: list[str]) -> list[str]:
    notes = []
    if slow:
        notes.append(f"On the slow, exact path: {listed((f'{name} ({node})' for name, node in slow.items()), 50)}")
    if unused:
        notes.append(f"Not used by the first samples' loss, so zero for them: {listed(unused, 50)}")
    return notes


def describe_result(plan: Plan, computed: int, seconds: float) -> str:
    manifest, path = plan.manifest, str(plan.folder)
    lines = [f"{manifest.rows:,} rows ({describe_statuses(manifest.statuses)}), {readable(manifest.size)}, in {path}"]
    if computed:
        rate = computed / max(seconds, 1e-9)
        lines.append(
            f"Computed {computed:,} rows in {seconds:.1f} s: {rate:,.{0 if rate >= 100 else 2}f} rows a second."
        )
    else:
        lines.append("Nothing to compute: the run is up to date.")
    if manifest.statuses.keys() - {Status.OK.value}:
        lines.append(f"`gradmill status {path}` shows why some rows have no gradient.")
    if manifest.truncated:
        lines.append(f"{manifest.truncated:,} samples were truncated (data.max_length).")
    if manifest.mean_gradient_norm is not None:
        lines.append(f"Norm of the mean gradient: {manifest.mean_gradient_norm:.6g}")
    reading = f'gradmill.open_run("{path}").to_pandas()' if uris.is_uri(path) else f'pandas.read_parquet("{path}")'
    return "\n".join([*lines, f"Read it with: {reading}"])
