"""Starts a new run, on whichever platform its spec names."""

from diloco_cli.launch.clusters.choice import scheduler_of
from diloco_cli.launch.devices import cannot_start
from diloco_cli.launch.forking import prepare_template
from diloco_cli.spec.platforms import Local
from diloco_cli.spec.run import RunSpec


def obstacles(spec: RunSpec) -> list[str]:
    """Why a sound spec cannot be started from this machine."""
    if spec.dry_run or not spec.is_submitted:
        return []
    return cannot_start(spec) if isinstance(spec.platform, Local) else scheduler_of(spec).problems()


def start(spec: RunSpec) -> int:
    """Returns the exit code. A local run is seen through to its end."""
    # Imported late, so that a bad config is refused without waiting for them.
    if spec.dry_run:
        from diloco_cli.launch.dry_run import dry_run

        return dry_run(spec)
    if not isinstance(spec.platform, Local):
        from diloco_cli.launch.clusters.submission import launch

        return launch(spec)
    prepare_template()
    from diloco_cli.launch.prepare import exclusively, prepare
    from diloco_cli.launch.supervisor import supervise

    directory, spec, introduction = prepare(spec)
    with exclusively(directory):
        return supervise(directory, spec, introduction)
