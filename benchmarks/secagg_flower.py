"""Masked sums with dropout recovery, beside Flower's SecAgg+: python benchmarks/secagg_flower.py

Times are median CPU seconds of all parties. A steady round is one in the middle of a run, and a single sum is
a whole run of one round, from the making of identities to `finish`. Flower sets up anew in every round. It
runs its own workflow, client mod and FedAvg on the full graph, over a grid that does not serialise messages.
"""

import gc
import logging
import os
import time
from collections import defaultdict
from copy import deepcopy

os.environ |= {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.compat.common import recorddict_compat
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.supercore.task_identity import TaskIdentity
from repeated_sums import repeated_sums

# Clients, values, dropouts allowed, clients that drop, repeats
CASES = [(4, 112_000, 1, 0, 25), (10, 1_000_000, 3, 0, 9), (50, 100_000, 5, 5, 2)]
FIRST_NODE = 100


class DirectGrid:
    def __init__(self, vectors, drop):
        self.vectors, self.drop, self.uploaded = vectors, drop, 0
        self.contexts = [
            Context(1, FIRST_NODE + index, {}, RecordDict(), {}) for index in range(len(vectors))
        ]

    def send_and_receive(self, messages, timeout=None):
        replies = []
        for message in messages:
            index = message.metadata.dst_node_id - FIRST_NODE
            # The mod changes its settings in place, and the workflow gives all clients the same object.
            if (stage := message.content.config_records["secaggplus_configs"]["stage"]) == "setup":
                message.content = deepcopy(message.content)
            if stage == "collect_masked_vectors" and index < self.drop:
                continue
            replies.append(secaggplus_mod(message, self.contexts[index], self.fit))
            if stage == "collect_masked_vectors":
                self.uploaded = replies[-1].content.config_records["secaggplus_configs"].count_bytes()
        return replies

    def fit(self, message, context):
        parameters = ndarrays_to_parameters([self.vectors[context.node_id - FIRST_NODE]])
        result = FitRes(Status(Code.OK, ""), parameters, 1, {})
        return Message(recorddict_compat.fitres_to_recorddict(result, False), reply_to=message)


def flower(vectors, dropouts, drop):
    grid, clients = DirectGrid(vectors, drop), len(vectors)
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), strategy=FedAvg())
    for index in range(clients):
        context.client_manager.register(GridClientProxy(FIRST_NODE + index, grid, 1))
    context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
    model = ndarrays_to_parameters([np.zeros_like(vectors[0])])
    context.state[MAIN_PARAMS_RECORD] = recorddict_compat.parameters_to_arrayrecord(model, True)
    # Flower's defaults would give it a far coarser grid than its 32 bits allow.
    finest = {"max_weight": 1, "quantization_range": 2 ** (32 - clients.bit_length())}
    SecAggPlusWorkflow(clients, clients - dropouts, **finest)(grid, context)
    (mean,) = context.state.array_records[MAIN_PARAMS_RECORD].to_numpy_ndarrays()
    return mean * (clients - drop), grid.uploaded


def timed(system, *arguments, **options):
    start = time.process_time()
    outcome = system(*arguments, **options)
    gc.collect()  # each pays for its own garbage
    return outcome, time.process_time() - start


def prepare_flower():
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    gc.freeze()


def main():
    prepare_flower()
    for clients, values, dropouts, drop, repeats in CASES:
        vectors = np.random.default_rng(0).uniform(-8, 8, (clients, values)).astype(np.float32)
        truth, times, outcomes = vectors[drop:].sum(axis=0, dtype=np.float64), defaultdict(list), {}
        for _ in range(repeats):
            outcomes["Flower"], seconds = timed(flower, vectors, dropouts, drop)
            times["Flower"].append(seconds)
            for name, reveal in (("steady, revealed", "coordinator"), ("steady, blind", "clients")):
                *outcomes[name], seconds = repeated_sums(vectors, 4, drop, dropouts=dropouts, reveal=reveal)
                times[name] += seconds
            outcomes["single, blind"], seconds = timed(repeated_sums, vectors, 1, drop, dropouts=dropouts)
            times["single, blind"].append(seconds)
        print(
            f"{f'{clients} x {values:,}, {drop} dropping':28}  seconds   faster  bytes a value  largest error"
        )
        for name, (total, uploaded, *_) in outcomes.items():
            seconds, error = np.median(times[name]), np.abs(total - truth).max()
            ratio = np.median(times["Flower"]) / seconds
            print(f"  {name:26}{seconds:9.4f}{ratio:8.1f}x{uploaded / values:15.2f}{error:15.1e}")


if __name__ == "__main__":
    main()
