"""A world whose shards are apart from the coordinator: each has its own delays, and can die alone."""

import functools
from collections import defaultdict
from dataclasses import dataclass

import msgspec

from diloco_cli.protocol import actions as act
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.ordering import DeliveryQueue
from diloco_cli.protocol.shard.shard import SyncerShard
from support.world import World, pack, unpack


@dataclass(eq=False)
class ShardConnection:
    number: int
    index: int
    shard: SyncerShard
    syncer: object
    open: bool = True
    last_up: float = 0.0
    last_down: float = 0.0


class ShardedWorld(World):
    def __init__(self, spec, *arguments, shards=3, **settings):
        self.masks = [sum(1 << bit for bit in range(index, 32, shards)) for index in range(shards)]
        self.shard_connections, self.links = {}, [None] * shards
        self.headers, self.pieces = defaultdict(DeliveryQueue), defaultdict(dict)  # on their way to islands
        self.loads = []  # each a shard and a job
        super().__init__(spec, *arguments, **settings)
        for index in range(shards):
            self.start_shard(index)

    def start_shard(self, index):
        self.shards[index] = shard = SyncerShard(self.settings, index, next(self.serial), f"shard-{index}")
        self.connect_shard(index, shard)

    def kill_shard(self, index):
        self.shards[index] = None
        self.sever_shard(self.links[index])

    def join_shards(self):
        """A connection outlasts an epoch, so a hello that is on its way reaches the next."""
        self.protocol = self.coordinator
        for link in (link for link in self.links if link and link.open):
            link.syncer = self.coordinator

    def kill_syncer(self):
        super().kill_syncer()
        for link in self.links:
            self.sever_shard(link)

    def connect_shard(self, index, shard):
        if self.shards[index] is shard and not self.coordinator:
            self.after(0.2, self.connect_shard, index, shard)
        elif self.shards[index] is shard and not self.end:
            link = self.links[index] = ShardConnection(next(self.serial), index, shard, self.coordinator)
            self.shard_connections[link.number] = link
            self.report(link, shard.connect())
            self.beat(link)

    def beat(self, link):
        if link.open and not self.end:
            self.report(link, m.Heartbeat())
            self.after(self.settings.failure.heartbeat_seconds / 4, self.beat, link)

    def sever_shard(self, link):
        if link and link.open:
            link.open = False
            closed = max(link.last_up, self.now + self.random.uniform(0.01, 0.5))
            self.at(closed, self.tell, link.syncer, act.Closed(link.number, "closed"))
            self.after(self.random.uniform(0.1, 1), self.connect_shard, link.index, link.shard)

    def report(self, link, message):
        link.last_up = max(link.last_up, self.now + self.random.uniform(0.001, 0.05))
        self.at(link.last_up, lambda: self.tell(link.syncer, act.Received(link.number, message)))

    def tell_shard(self, action):
        link = self.shard_connections[action.connection]
        link.last_down = max(link.last_down, self.now + self.random.uniform(0.001, 0.05))
        if isinstance(action, act.Disconnect):
            self.at(link.last_down, self.sever_shard, link)
        else:
            self.at(link.last_down, self.reach_shard, link, action.message)

    def reach_shard(self, link, event):
        for output in link.shard.handle(event) if link.open else ():
            match output:
                case m.Message():
                    self.report(link, output)
                case act.Send(number, message):
                    delay = self.random.uniform(0, 2) * self.connections[number].island.latency
                    self.after(delay, self.piece_arrives, self.connections[number], link.index, message)
                case job:
                    self.loads += [(link.index, job)] * hasattr(job, "saved")
                    self.after(self.seconds_for(job), self.reach_shard, link, self.do(job, link.index))

    def reach_syncer(self, connection, message):
        """A shard's rows may arrive before the header or after it."""
        if not m.has_payload(message):
            return super().reach_syncer(connection, message)
        for link in filter(None, self.links):
            if link.syncer is connection.syncer and (not isinstance(message, m.Copy) or link.index in message.shards):
                self.after(
                    self.random.uniform(0, 0.1), self.reach_shard, link, act.RowsReceived(connection.number, message)
                )
        return self.tell(connection.syncer, act.Received(connection.number, m.without_payload(message)))

    def reach_island(self, connection, message):
        self.headers[connection].add(message)
        self.release(connection)

    def piece_arrives(self, connection, shard, message):
        if connection.open:
            self.pieces[connection, message.transfer][shard] = unpack(message.payload)[0]
            self.release(connection)

    def release(self, connection):
        def is_whole(message):
            return not m.has_payload(message) or len(self.pieces[connection, message.transfer]) == len(self.masks)

        for message in self.headers[connection].release(is_whole):
            if m.has_payload(message):
                value = functools.reduce(int.__or__, self.pieces[connection, message.transfer].values())
                message = msgspec.structs.replace(message, payload=pack(value))
            connection.island.arrive(connection, message)
