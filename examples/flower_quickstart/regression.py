"""Linear regression on simulated data, as an ordinary Flower app. Three marked lines make it secure."""

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp, strategy

from securefed.flower import SecureMod, SecureStrategy  # secure

client = ClientApp(mods=[SecureMod(allow=["no-dp"])])  # secure
server = ServerApp()


def simulated(context):
    random = np.random.default_rng(number := context.node_config["partition-id"])
    x = random.normal(size=(50 * (number + 1), 8))
    return x, x @ np.arange(8) + random.normal(size=len(x))


@client.train()
def train(message, context):
    (x, y), (start,) = simulated(context), message.content["arrays"].to_numpy_ndarrays()
    weights, pull = start.copy(), message.content["config"].get("proximal-mu", 0.0)
    for _ in range(10):
        weights -= 0.1 * (x.T @ (x @ weights - y) / len(y) + pull * (weights - start))
    metrics = MetricRecord({"loss": float(np.mean((x @ weights - y) ** 2)), "num-examples": len(y)})
    return Message(RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics}), reply_to=message)


@client.evaluate()
def evaluate(message, context):
    (x, y), (weights,) = simulated(context), message.content["arrays"].to_numpy_ndarrays()
    metrics = MetricRecord({"loss": float(np.mean((x @ weights - y) ** 2)), "num-examples": len(y)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid, context):
    config = context.run_config
    chosen = getattr(strategy, config["strategy"])(
        min_available_nodes=3, min_train_nodes=3, min_evaluate_nodes=3
    )
    chosen = SecureStrategy(chosen, config["roster"])  # secure
    result = chosen.start(grid=grid, initial_arrays=ArrayRecord([np.zeros(8)]), num_rounds=config["rounds"])
    losses = [metrics["loss"] for metrics in result.evaluate_metrics_clientapp.values()]
    np.savez(config["out"], weights=result.arrays.to_numpy_ndarrays()[0], losses=losses)
