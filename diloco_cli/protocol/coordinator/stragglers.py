"""What is done about a straggler: the response escalates one level at a time, and is undone once it recovers."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import ActionQueue, CountReplacement
from diloco_cli.protocol.coordinator.data.leases import DataLeases
from diloco_cli.protocol.coordinator.membership import Member, Membership
from diloco_cli.protocol.coordinator.straggler_detection import WINDOW, Finding, StepTimes, examine, policy_for
from diloco_cli.protocol.settings import ProtocolSettings

LEVELS = ("none", "report", "exclude", "reassign", "replace")
_NONE, _REPORT, _EXCLUDE, _REASSIGN, _REPLACE = range(len(LEVELS))
_CONFIRMATIONS = 4  # bad samples in a row before a report; recovering takes a whole window of good ones


@dataclass
class _Case:
    """What is known of one incarnation of an island, and what is being done about it. It outlasts a connection."""

    incarnation: int
    times: StepTimes
    level: int = _NONE
    since: float = 0.0  # when it reached that level
    finding: Finding | None = None  # the last one that made it an outlier
    streak: int = 0  # counts bad samples in a row if positive, and good ones if negative
    microbatches: int | None = None  # how many it can take and keep pace, under a synchronous method


class Escalation:
    """Moves each straggler up through the `LEVELS`, as far as `failure.stragglers.action` allows."""

    _only_reports_by_default = False

    def __init__(
        self,
        settings: ProtocolSettings,
        membership: Membership,
        leases: DataLeases,
        actions: ActionQueue,
        is_link_followed: Callable[[Member], bool],
    ) -> None:
        self._is_link_followed = is_link_followed
        self._settings = settings
        self._membership = membership
        self._leases = leases
        self._actions = actions
        self._policy = policy_for(settings.failure.stragglers, settings.share_cores)
        self._highest_level = self._highest_allowed_level()
        self._cases: dict[str, _Case] = {}  # by island
        self._replacements = 0
        self._last_replacement = -math.inf

    def _highest_allowed_level(self) -> int:
        if self._policy.action != "auto":
            return LEVELS.index(self._policy.action)
        is_cautious = self._only_reports_by_default or self._settings.failure.on_fault == "stop"
        return _REPORT if is_cautious else _REPLACE

    def inherit(self, replacements: int, now: float) -> None:
        """Counts the replacements that earlier syncers made. The cooldown starts again, as they had other clocks."""
        self._replacements = replacements
        self._last_replacement = now if replacements else -math.inf

    def admit(self, member: Member) -> None:
        """Gives a new incarnation a clean record. One that only connects again keeps its case."""
        hello = member.hello
        case = self._cases.get(member.name)
        if case is None or case.incarnation != hello.incarnation:
            self._cases[member.name] = _Case(hello.incarnation, StepTimes(hello.kind, self._settings.share_cores))
            self._membership.demoted.discard(member.name)

    def link_timed(self, member: Member, seconds: float) -> None:
        self._cases[member.name].times.link_timed(seconds)

    def stepped(self, member: Member, report: m.Stepped, now: float) -> None:
        """Takes a step's timing. Reports the island once it has been slow for long enough, or lets it recover."""
        if self._highest_level == _NONE:
            return
        case = self._cases[member.name]
        has_new_sample = case.times.stepped(report)
        if not has_new_sample:
            return

        peer_times = [self._cases[peer.name].times for peer in self._membership.training if peer is not member]
        finding = examine(case.times, peer_times, self._policy)
        is_well = finding.slowdown < (1 + self._policy.slowdown) / 2  # less than halfway to the threshold
        if finding.is_outlier:
            case.finding = finding
            case.streak = max(0, case.streak) + 1
        elif is_well:
            case.streak = min(0, case.streak) - 1
        else:
            case.streak = 0

        if case.level == _NONE and case.streak >= _CONFIRMATIONS:
            self._move(member, case, _REPORT, now)
        elif case.level != _NONE and case.streak <= -WINDOW:
            self._move(member, case, _NONE, now)
        self._enforce(member, case)

    def advance(self, now: float) -> list[tuple[Member, bool]]:
        """Moves the stragglers that are still slow up a level, if their time at the present one is over.

        Returns the island that must give up its active slot, if there is one, and whether its process is replaced too.
        The island has already been told.
        """
        for member in self._membership.members.values():
            case = self._cases[member.name]
            is_due = _NONE < case.level < self._highest_level and now >= case.since + self._policy.escalate_seconds
            is_still_slow = case.streak > 0
            if not (is_due and is_still_slow and self._may_escalate(member, case, now)):
                continue

            self._move(member, case, case.level + 1, now)
            if case.level == _REPLACE:
                self._replace_island(member, case, now)
                return [(member, True)]
            if case.level == _REASSIGN and self._has_standby(member):
                self._membership.demoted.add(member.name)
                member.send(m.StandBy())
                return [(member, False)]
            self._enforce(member, case)
        return []

    def _replace_island(self, member: Member, case: _Case, now: float) -> None:
        self._replacements += 1
        self._last_replacement = now
        self._actions.append(CountReplacement())
        blamed = self._host_name(member, case) or ""
        member.send(m.Exit(failed=False, reason="it straggles, and is replaced", blamed=blamed))

    def _may_escalate(self, member: Member, case: _Case, now: float) -> bool:
        """Returns whether the next level would help, is allowed, and leaves a quorum of other islands."""
        if member.is_leaving:
            return False
        # A long link that the rounds follow costs no work, and a replacement would have the same one.
        if case.finding and case.finding.cause == "network" and self._is_link_followed(member):
            return False
        if case.level + 1 == _REPLACE:
            are_used_up = self._replacements >= self._policy.max_replacements
            is_cooling_down = now < self._last_replacement + self._policy.cooldown_seconds
            if are_used_up or is_cooling_down:
                return False
        peers_in_step = sum(peer is not member and not peer.excluded for peer in self._membership.stepping)
        return peers_in_step >= self._settings.failure.quorum

    def _has_standby(self, member: Member) -> bool:
        """Returns whether the island has an active slot that a standby could take. A demoted standby does not count."""
        has_active_slot = member.training and not member.hello.extra
        standbys = [peer for peer in self._membership.members.values() if peer.standing_by and not peer.training]
        return has_active_slot and any(standby.name not in self._membership.demoted for standby in standbys)

    def _move(self, member: Member, case: _Case, level: int, now: float) -> None:
        """Puts a case at another level, and records that."""
        assert case.finding is not None
        finding = case.finding
        case.level = level
        case.since = now
        case.microbatches = self._microbatches_to_keep_pace(member, finding) if level == _REASSIGN else None
        self._actions.record(
            "straggler",
            island=member.name,
            action=LEVELS[level] if level != _NONE else "recover",
            cause=finding.cause,
            slowdown=finding.slowdown,
            host=finding.host if len(member.hello.hosts) > 1 else None,
            host_name=self._host_name(member, case),
            microbatches=case.microbatches,
        )

    def _host_name(self, member: Member, case: _Case) -> str | None:
        """Returns the name of the host that is to blame, or of the first if none is, provided the island named it."""
        if case.finding is None:
            return None
        host = case.finding.host or 0
        names = member.hello.hosts
        return names[host] if host < len(names) else None

    def _enforce(self, member: Member, case: _Case) -> None:
        """Applies the measures of the case's level to the island.

        This is repeated with every sample, because a new connection starts with no measures in force.
        """
        if not member.training or member.is_leaving:
            return
        member.excluded = case.level >= _EXCLUDE and case.microbatches is None
        if member.microbatches != case.microbatches:
            member.microbatches = case.microbatches
            member.send(m.Throttle(case.microbatches or member.hello.microbatches))
        self._shorten_lease(member, is_short=case.level >= _REASSIGN)

    def _microbatches_to_keep_pace(self, member: Member, finding: Finding) -> int | None:
        """Returns how many microbatches a straggler should take in a step, or None to leave its steps as they are."""
        return None  # under the decoupled method, nobody waits for its steps

    def _shorten_lease(self, member: Member, is_short: bool) -> None:
        """Puts an island on a short lease and recalls the rest of its data, or puts it back on a usual lease."""
        was_short = member.on_short_lease
        member.on_short_lease = is_short
        if is_short and not was_short:
            self._leases.shorten(member)
