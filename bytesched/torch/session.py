"""Turns the backward passes of this process into rounds.

There is one session for all wrapped optimizers, so that a backward pass is one round whichever
parameters it reaches on each rank. A pass begins with nothing pending: autograd writes gradients
in C++, where no guard sees it.
"""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from bytesched.comm import Gather, Transfer, World, world
from bytesched.core import is_fast_link
from bytesched.torch import _private, adoption, cuda_graphs, ddp, guard
from bytesched.torch.buckets import Bucket, Slot
from bytesched.torch.buffers import BufferSync, Place, buffer_places
from bytesched.torch.compiled import Gates
from bytesched.torch.habits import Habits
from bytesched.torch.layout import Layout
from bytesched.torch.passes import Pass
from bytesched.torch.preemption import Preemption
from bytesched.torch.records import Kind, Record, common_kind
from bytesched.torch.rounds import Round
from bytesched.torch.settler import Settler
from bytesched.torch.shipment import Shipment
from bytesched.torch.survey import leaves


class Session:
    def __init__(self, job: World) -> None:
        self.job = job
        self.layout = Layout(job.size, self._on_gradient)
        self.habits = Habits(speaks=job.rank == 0)
        self.settler = Settler(job, self.habits)
        self.round: Round | None = None  # the latest, until the next pass begins
        self.rounds = 0
        self.unsure = False  # whether a peer may have run a round that this rank has not
        self.may_be_mispaired = False  # whether the gradients were cleared meanwhile
        self.joining = False
        self.unchecked: list[Transfer] = []  # comparisons of step records
        self._clipping = False  # whether any rank said so in the last round
        self._channel = job.channel()
        self._events = 0
        self._pass: Pass | None = None  # while one runs
        self._pass_s = 0.0
        self._places: list[Place] = []
        self._buffers: BufferSync | None = None
        _private.wrap_backward(self._backward)
        self.gates = Gates(self.layout, lambda: self.synchronize("compiled"))
        self.preemption = Preemption(job, self._position, self._is_quiet, self.synchronize)
        cuda_graphs.watch(self.synchronize, self.quiesce)
        guard.between_layers = self.settler.settle_if_complete
        os.register_at_fork(before=self._before_fork)
        job.before_exit(self.drain)

    @property
    def in_pass(self) -> bool:
        return self._pass is not None

    # Waiting

    @_private.never_compiled
    def synchronize(self, cause: str = "other") -> None:
        """Finish every deferred delivery and update."""
        with guard.lock:
            if not self.in_pass:
                self.settler.wait_all(cause)
                if self._buffers is not None:
                    self._buffers.settle()
                guard.disarm()

    def quiesce(self) -> None:
        """Synchronize, and let every transfer of the last round end."""
        self.synchronize()
        if (round := self.round) is not None and not self.in_pass:
            self.settler.block_on(round.ended)

    def drain(self) -> None:
        """Quiesce, and draw what follows from the last round's records."""
        self.quiesce()
        while self.unchecked:
            self.unchecked.pop(0).wait()
        round, self.round, self._buffers = self.round, None, None
        if round is None:
            return
        records = [record for record in round.records if record.kind is Kind.ROUND]
        round.shipments = []
        self._clipping = any(record.clipped for record in records)
        if records[0].order is not None:
            self.layout.reorder(records[0].order)
        self.layout.change_link(records[0].fast_link)
        self.drop({number for record in records for number in record.dead})

    def drop(self, members: Any) -> None:
        before = [slot.param for slot in self.layout.slots.values()] if members else []
        for member in self.layout.members:
            if member.number in members and member.shards is not None:
                member.shards.close()
        self.layout.drop(members)
        ddp.unschedule([param for param in before if id(param) not in self.layout.slots])
        if not self.layout.members:
            self._places, self._clipping = [], False

    def _position(self) -> int | None:
        alive = any(member.optimizer() is not None for member in self.layout.members)
        return self._events if alive else None

    def _is_quiet(self) -> bool:
        """Whether `synchronize` would not wait."""
        if self.round is not None and not self.round.resolved.done:
            return False
        for shipment in self.settler.pending:
            if shipment.arrival.error is None:
                shipment.demand()
        return self.round is None or self.round.ended.done

    def _before_fork(self) -> None:
        # A child has no progress thread, so it could never wait for a weight.
        self.synchronize()

    # Records

    def next_key(self) -> tuple[int, int]:
        """The key of the record that this rank will publish next."""
        return self._channel, self._events

    def publish(self, record: Record) -> Gather:
        key = self.next_key()
        self._events += 1
        what = "a backward pass" if record.kind is Kind.ROUND else "a step"
        return self.job.gather_async(key, record, what)

    def check_later(self, record: Record) -> None:
        """Publish `record`, and end the job if the peers' turn out to disagree with it."""
        checked = self.job.promise("a step")

        def check(gather: Gather) -> None:
            try:
                gather.wait()
                common_kind(gather.objects())
            except Exception as error:
                self.job.doom(error)
                checked.fail(error)
            else:
                checked.release()

        self.unchecked.append(checked)
        self.publish(record).add_done_callback(check)

    # A round

    def prepare(self) -> None:
        """Get ready for a new round."""
        self.drain()
        if self.layout.refresh():
            buckets = self.layout.buckets
            on_cpu = [bucket.nbytes for bucket in buckets if bucket.device.type == "cpu"]
            self.job.expect(sum(bucket.nbytes for bucket in buckets), on_cpu)
            quiet = {id(m) for s in ddp.shells if not s.broadcast_buffers for m in s.modules()}
            for member in self.layout.members:
                if (model := member.model) is not None:
                    member.places = [] if id(model) in quiet else buffer_places(model)
            places = {id(place): place for member in self.layout.members for place in member.places}
            self._places = list(places.values())

    def open_round(self, key: Any) -> Round:
        self.rounds += 1
        buckets, scatters = self.layout.buckets, not self.joining
        self.round = Round(
            self.job, key, self.rounds, buckets, self.settler, self._clipping, scatters
        )
        return self.round

    def _sync_buffers(self, round: Round, may_lead: bool = True) -> None:
        """Not before the pass has ended: recomputation changes buffers."""
        if self._places:
            offers = may_lead and (self.job.rank == 0 or self.joining)
            self._buffers = BufferSync(self.job, (round.key, "buffers"), self._places, offers)
            round.track(self._buffers.transfer)

    def close_round(self, round: Round, record: Record, waits: bool = True) -> None:
        """Seal `round` and publish `record`. Without `waits`, the gradients are left undefined."""
        record.digest, record.dead = self.layout.digest, self.layout.dead_members()
        record.clipped = any(m.clipped or m.clipped_before for m in self.layout.members)
        record.fast_link = is_fast_link(self.job.link.tuner.bytes_per_s, self.layout.fast_link)
        self.settler.homes.take()
        exposed = round.seal(record)
        self._sync_buffers(round)
        self.settler.pending = list(round.shipments)
        round.resolve_after(self.publish(record))
        if waits:
            self._hand_over(round, record, exposed)

    def follow(self, key: Any, records: list[Record], as_zero: bool) -> None:
        """Take part in a round that only the peers began."""
        self.prepare()
        round = self.open_round(key)
        self._sync_buffers(round, may_lead=not as_zero)
        record = Record(Kind.ROUND)
        exposed = []
        self.settler.homes.take()
        if as_zero:
            round.stand_aside()
        else:
            exposed = round.seal(record, sends=False)
        self.settler.pending = list(round.shipments)
        round.resolve(records)
        self._hand_over(round, record, exposed)

    def _hand_over(self, round: Round, record: Record, exposed: list[Shipment]) -> None:
        """Wait for what the guards cannot cover."""
        missing = set(record.missing)
        slots = self.layout.slots.values() if missing else ()
        if any(slot.number in missing and slot.param.requires_grad for slot in slots):
            # Whether `.grad` is None must be right at once, and only the peers know.
            self.settler.block_on(round.resolved)
            round.fill_missing(record.missing)
        self.settler.wait_all("alias", exposed)
        if self._buffers is not None:
            self._buffers.defer()

    def leave(self) -> None:
        """Return to the script, with the guards up."""
        if self.settler.pending:
            self.gates.resume()
        guard.arm()

    # A backward pass

    def _backward(self, run: Callable[[], Any], roots: Sequence[Any]) -> Any:
        members = self.layout.members
        if cuda_graphs.is_capturing():
            if self._reaches_a_parameter(roots):
                raise cuda_graphs.refusal("backward()")
            return run()
        if self.in_pass or all(member.optimizer() is None for member in members):
            self.synchronize()
            self.retire()
            return run()
        with self.preemption.event():
            self._begin(roots)
            try:
                result = run()
            except BaseException:
                self._end(roots, failed=True)
                raise
            self._end(roots)
            self.leave()
        return result

    def retire(self) -> None:
        """Let go of the models once no optimizer is left."""
        dead = self.layout.dead_members()
        if dead and len(dead) == len(self.layout.members) and not self.in_pass:
            self.drain()
            self.drop(dead)

    def _begin(self, roots: Sequence[Any]) -> None:
        with guard.lock:
            for member in list(self.layout.members):
                adoption.follow_changes(self, member)
            self.prepare()
            buckets, held = self.layout.buckets, self._held_buckets()
            self._pass = Pass(self.job, roots, buckets, held, self._pass_s, self._pass_round)

    def _pass_round(self) -> Round:
        return self.round or self.open_round(self.next_key())

    def _held_buckets(self) -> set[Bucket]:
        members = {member for member in self.layout.members if member.no_sync_depth}
        params: set[int] = set()
        for shell in ddp.shells:
            at_forward, shell.sync_at_forward = shell.sync_at_forward, None
            if not (shell.require_backward_grad_sync if at_forward is None else at_forward):
                params.update(map(id, shell.parameters()))
        if not members and not params:
            return set()
        return {
            bucket
            for bucket in self.layout.buckets
            if members.intersection(bucket.slots[0].members) or id(bucket.params[0]) in params
        }

    def _on_gradient(self, slot: Slot, param: Tensor) -> None:
        """The start barrier. Autograd calls this for every gradient, so it does little."""
        if self._pass is None:
            # Something drove the autograd engine directly.
            self._begin(())
            _private.after_backward(self._end)
        assert self._pass is not None
        self._pass.on_gradient(slot, param)

    def _end(self, roots: Sequence[Any] = (), failed: bool = False) -> None:
        with guard.lock, _private.plain_context():
            ended, self._pass = self._pass, None
            assert ended is not None
            reached = ended.end()
            self._pass_s = time.perf_counter() - ended.began_s
            if self.round is None and reached <= ended.held:
                if reached or len(ended.held) == len(self.layout.buckets):
                    return
                if not self._stands_for_a_round(roots, failed):
                    self.unsure = True
                    return
            round = self._pass_round()
            self._include_unreached(reached - ended.held, ended.held)
            held = [bucket for bucket in ended.held if bucket.unsynced]
            for bucket in held:
                bucket.unsynced = False
            ended.mark_exposed(round)
            self.close_round(round, Record(Kind.ROUND, order=ended.new_order()), waits=not failed)
            for bucket in self.layout.buckets if failed else held:
                bucket.unsynced = True
        if self.job.recorder.enabled:
            self.job.recorder.emit("backward", "backward", ended.began_s, time.perf_counter())

    def _include_unreached(self, reached: set[Bucket], held: set[Bucket]) -> None:
        """A pass averages all gradients of the optimizers that it reaches, even any set by hand."""
        for member in self.layout.members if len(reached) < len(self.layout.buckets) else ():
            if not reached.isdisjoint(buckets := member.buckets(self.layout.buckets)):
                for bucket in buckets:
                    bucket.unsynced |= bucket not in held

    def _reaches_a_parameter(self, roots: Sequence[Any]) -> bool:
        return any(id(leaf) in self.layout.slots for leaf in leaves(roots))

    def _stands_for_a_round(self, roots: Sequence[Any], failed: bool) -> bool:
        """For a pass that reached no parameter, and so may be one that this rank runs alone."""
        if failed:
            return self._reaches_a_parameter(roots)
        if self.unsure:  # the script has turned to some other model
            return False
        losses = [root for root in roots if isinstance(root, Tensor) and root.numel() == 1]
        is_placeholder = not any(isinstance(leaf, Parameter) for leaf in leaves(roots))
        return is_placeholder and bool(losses) and not any(losses)  # for a batch that was empty


@functools.cache
def session() -> Session:
    return Session(world())
