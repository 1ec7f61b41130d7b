"""Keeps an island that computes wrong numbers from the global model, and decides what becomes of it."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import ActionQueue
from diloco_cli.protocol.coordinator.health.step_checks import StepChecks
from diloco_cli.protocol.coordinator.membership import Member, Membership
from diloco_cli.protocol.settings import ProtocolSettings

_MAX_REACH = 4  # how many times further than the other islands' a contribution may move a value
_STEPS_TO_FORGIVE = 48  # an island's offences are forgotten once this many of its steps have reached every fragment


class FaultyIslands:
    """Judges the islands' steps and contributions, and counts each island's offences."""

    def __init__(self, settings: ProtocolSettings, membership: Membership, actions: ActionQueue) -> None:
        self._settings = settings
        self._membership = membership
        self._actions = actions
        self._steps = StepChecks(settings.failure.max_loss_rise)
        self._ages: Counter[Member] = Counter()  # steps on this connection
        self._last_merged: dict[Member, m.Contribution] = {}
        self._merged_peaks: defaultdict[str, dict[int, float]] = defaultdict(dict)  # the last, by island and fragment
        self._offences: Counter[str] = Counter()  # by island: how often it has been dismissed
        self._clean_streak: Counter[str] = Counter()  # by island: the steps in its contributions since its last offence
        self.left_out: dict[Member, str] = {}  # the islands that a round has refused to merge, each with the reason

    @property
    def have_all_failed(self) -> bool:
        """Whether no reset has helped any island, so that the fault must be the global model's."""
        return all(map(self._is_hopeless, self._settings.islands))

    def suspects_all(self, islands: Iterable[str]) -> bool:
        """Returns whether each of these islands has an offence that is not yet forgiven."""
        return bool(self._offences) and all(island in self._offences for island in islands)

    def leave(self, member: Member) -> None:
        del self._ages[member]
        self._last_merged.pop(member, None)
        self.left_out.pop(member, None)

    def objection_to_step(self, member: Member, report: m.Stepped) -> str | None:
        """Takes a step's figures, and returns why they show the island to be faulty, if they do."""
        self._ages[member] += 1
        peers = [peer.name for peer in self._membership.training if peer is not member]
        return self._steps.objection(member.name, report, self._ages[member], peers)

    def objection_to_contribution(self, contribution: m.Contribution, period: float) -> str | None:
        """Returns why a contribution cannot be sound, whatever the other islands' are like, or else None.

        Optimizers move a value by a small multiple of the rate per step. Far more than that is a fault. A contribution
        of few steps gets the limit of a whole `period`, since it also holds what the codec left out of earlier ones.
        """
        steps = max(contribution.steps, period)
        limit = self._settings.failure.max_update_ratio * self._settings.optimizer.lr * steps
        has_trained = contribution.tokens > contribution.untrained_tokens or not contribution.steps
        if contribution.peak <= limit and has_trained:
            return None
        return f"its contribution held a change of {contribution.peak:.3g}, where the limit is {limit:.3g}"

    def within_bounds(self, contributions: Mapping[Member, m.Contribution]) -> dict[Member, m.Contribution]:
        """Returns the contributions that a round may merge, and adds the islands of the others to `left_out`.

        This bounds what one island can do to the global model.
        """
        accepted = {}
        for member, contribution in contributions.items():
            limit = self._limit(member, contributions)
            if contribution.peak > limit:
                self.left_out[member] = (
                    f"its contribution held a change of {contribution.peak:.3g}, "
                    f"where those of the other islands allow {limit:.3g}"
                )
            else:
                accepted[member] = contribution
                self._merged_peaks[member.name][self._settings.fragment(contribution.round)] = contribution.peak
                self._count_as_clean(member.name, contribution.steps)
        self._last_merged |= accepted
        return accepted

    def dismiss(self, member: Member, reason: str, are_others_sound: bool) -> None:
        """Counts an offence, and resets the island, or ends it if resets have not helped."""
        self._offences[member.name] += 1
        del self._clean_streak[member.name]
        self._merged_peaks.pop(member.name, None)
        # Hardware is blamed only once, since a fault that follows an island to other machines is not theirs.
        has_just_run_out_of_resets = self._offences[member.name] == self._settings.failure.max_resets + 1

        order: m.Reset | m.Exit
        if not self._is_hopeless(member.name):
            order = m.Reset()
        elif are_others_sound and has_just_run_out_of_resets:
            hosts = member.hello.hosts
            blamed = hosts[0] if len(hosts) == 1 else ""
            order = m.Exit(failed=False, reason=f"it is faulty, and is replaced: {reason}", blamed=blamed)
        else:
            order = m.Exit(failed=True, reason=f"diverged: {reason}")
        action = "reset" if isinstance(order, m.Reset) else "replace"
        self._actions.record("faulty_island", island=member.name, reason=reason, action=action)
        member.send(order)

    def _limit(self, member: Member, contributions: Mapping[Member, m.Contribution]) -> float:
        """Returns a peak up to which an island's contribution is sound, judging by those of the other islands.

        Each of them counts with the larger of its contribution to this round and its last merged one.
        """
        judged = contributions[member]
        if not (judged.peak and judged.rates):
            return math.inf
        # A sound optimizer may move a value by its rate. Islands that hardly move must not make that look wrong.
        least_limit = _MAX_REACH * judged.rates + self._most_kept(member, judged)
        if judged.peak <= least_limit:  # the usual case, which spares a round the comparison of every pair of islands
            return least_limit

        usual_peaks = []
        for peer in self._membership.training:
            if peer is member:
                continue
            samples = [contributions.get(peer), self._last_merged.get(peer)]
            usable = [sample for sample in samples if sample and sample.peak and sample.rates]
            if usable:
                usual_peaks.append(max(_peak_at_the_pace_of(judged, sample) for sample in usable))
        if not usual_peaks:
            return math.inf
        return max(_MAX_REACH * statistics.median(usual_peaks), least_limit)

    def _most_kept(self, member: Member, contribution: m.Contribution) -> float:
        """Returns the most that a contribution can hold of what the codec left out of the fragment's last one.

        That stays in the parameters with the overlap's progress, however low the rate has fallen since.
        """
        fragment = self._settings.fragment(contribution.round)
        return self._settings.kept_progress * self._merged_peaks[member.name].get(fragment, 0.0)

    def _count_as_clean(self, island: str, steps: int) -> None:
        self._clean_streak[island] += steps
        if self._clean_streak[island] >= _STEPS_TO_FORGIVE * self._settings.method.fragments:
            del self._offences[island]

    def _is_hopeless(self, island: str) -> bool:
        return self._offences[island] > self._settings.failure.max_resets


def _peak_at_the_pace_of(judged: m.Contribution, sample: m.Contribution) -> float:
    """Returns the peak that `sample` would have, had it come from the same steps and rates as `judged`.

    Steps partly cancel each other, so fewer of them go further for their rates.
    """
    return sample.peak * judged.rates / sample.rates * math.sqrt(max(1, sample.steps / judged.steps))
