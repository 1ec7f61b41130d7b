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
_CONFIRMATIONS = 4  # samples in a row before a report; it takes a whole window of good ones to recover


@dataclass
class _Case:
    incarnation: int
    times: StepTimes
    level: int = _NONE
    since: float = 0.0
    finding: Finding | None = None  # the last that made it an outlier
    streak: int = 0  # of bad samples if positive, of good ones if negative
    microbatches: int | None = None  # with which it keeps pace under a synchronous method


class Escalation:
    _only_reports_by_default = False

    def __init__(
        self,
        settings: ProtocolSettings,
        membership: Membership,
        leases: DataLeases,
        actions: ActionQueue,
        is_link_followed: Callable[[Member], bool],
    ) -> None:
        """A long link that the rounds follow costs no work, and a replacement would have the same one."""
        self._is_link_followed = is_link_followed
        self._settings = settings
        self._membership = membership
        self._leases = leases
        self._actions = actions
        self._policy = policy = policy_for(settings.failure.stragglers, settings.share_cores)
        is_cautious = self._only_reports_by_default or settings.failure.on_fault == "stop"
        self._top = (_REPORT if is_cautious else _REPLACE) if policy.action == "auto" else LEVELS.index(policy.action)
        self._cases: dict[str, _Case] = {}
        self._replacements = 0
        self._last_replacement = -math.inf

    def inherit(self, replacements: int, now: float) -> None:
        """Those of earlier syncers. Their clocks were others, so the cooldown starts again."""
        self._replacements = replacements
        self._last_replacement = now if replacements else -math.inf

    def admit(self, member: Member) -> None:
        if member.name not in self._cases or self._cases[member.name].incarnation != member.hello.incarnation:
            self._cases[member.name] = _Case(
                member.hello.incarnation, StepTimes(member.hello.kind, self._settings.share_cores)
            )
            self._membership.demoted.discard(member.name)

    def link_timed(self, member: Member, seconds: float) -> None:
        self._cases[member.name].times.link_timed(seconds)

    def stepped(self, member: Member, report: m.Stepped, now: float) -> None:
        case = self._cases[member.name]
        if self._top == _NONE or not case.times.stepped(report):
            return
        others = [self._cases[each.name].times for each in self._membership.training if each is not member]
        finding = examine(case.times, others, self._policy)
        if finding.is_outlier:
            case.finding, case.streak = finding, max(0, case.streak) + 1
        else:
            is_well = finding.slowdown < (1 + self._policy.slowdown) / 2
            case.streak = min(0, case.streak) - 1 if is_well else 0
        if case.level == _NONE and case.streak >= _CONFIRMATIONS:
            self._move(member, case, _REPORT, now)
        elif case.level != _NONE and case.streak <= -WINDOW:
            self._move(member, case, _NONE, now)
        self._enforce(member, case)

    def advance(self, now: float) -> list[tuple[Member, bool]]:
        """Returns the islands that must give up their active slot, and whether each also ends. They have been told."""
        for member in self._membership.members.values():
            case = self._cases[member.name]
            is_due = _NONE < case.level < self._top and now >= case.since + self._policy.escalate_seconds
            if not (is_due and case.streak > 0 and self._may_escalate(member, case, now)):
                continue
            self._move(member, case, case.level + 1, now)
            if case.level == _REPLACE:
                self._replacements = self._replacements + 1
                self._last_replacement = now
                self._actions.append(CountReplacement())
                member.send(m.Exit(False, "it straggles, and is replaced", blamed=self._host_name(member, case) or ""))
                return [(member, True)]
            if case.level == _REASSIGN and self._has_standby(member):
                self._membership.demoted.add(member.name)
                member.send(m.StandBy())
                return [(member, False)]
            self._enforce(member, case)
        return []

    def _may_escalate(self, member: Member, case: _Case, now: float) -> bool:
        if case.finding and case.finding.cause == "network" and self._is_link_followed(member):
            return False
        others = sum(each is not member and not each.excluded for each in self._membership.training)
        if case.level + 1 == _REPLACE and (
            self._replacements >= self._policy.max_replacements
            or now < self._last_replacement + self._policy.cooldown_seconds
        ):
            return False
        return others >= self._settings.failure.quorum

    def _has_standby(self, member: Member) -> bool:
        spare = (each for each in self._membership.members.values() if each.standing_by and not each.training)
        return (
            member.training
            and not member.hello.extra
            and any(each.name not in self._membership.demoted for each in spare)
        )

    def _move(self, member: Member, case: _Case, level: int, now: float) -> None:
        assert case.finding is not None
        case.level, case.since, finding = level, now, case.finding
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
        return dict(enumerate(member.hello.hosts)).get(case.finding.host or 0) if case.finding else None

    def _enforce(self, member: Member, case: _Case) -> None:
        """A new connection starts from nothing, so this is repeated."""
        if not member.training:
            return
        member.excluded = case.level >= _EXCLUDE and case.microbatches is None
        if member.microbatches != case.microbatches:
            member.microbatches = case.microbatches
            member.send(m.Throttle(case.microbatches or member.hello.microbatches))
        self._shorten_lease(member, case.level >= _REASSIGN)

    def _microbatches_to_keep_pace(self, member: Member, finding: Finding) -> int | None:
        return None  # nobody waits for its steps

    def _shorten_lease(self, member: Member, is_short: bool) -> None:
        was_short = member.on_short_lease
        member.on_short_lease = is_short
        if is_short and not was_short:
            self._leases.shorten(member)
