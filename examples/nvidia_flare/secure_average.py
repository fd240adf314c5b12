"""A controller and an executor for NVIDIA FLARE that carry securefed's bytes. job.py runs them."""

import time
from pathlib import Path

import numpy as np
from nvflare.apis.controller_spec import Task
from nvflare.apis.executor import Executor
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable

import securefed

TASK, PATIENCE_SECONDS = "securefed", 600


class SecureController(Controller):
    """Each site's name in FLARE is its name in the agreement."""

    def __init__(self, agreement):
        super().__init__()
        self.agreement = agreement

    def control_flow(self, abort_signal, fl_ctx):
        coordinator = securefed.Coordinator(securefed.Agreement.from_bytes(Path(self.agreement).read_bytes()))
        while not coordinator.done and not abort_signal.triggered:
            stage, replies = (coordinator.round, coordinator.stage), []

            def keep(client_task, fl_ctx, replies=replies):
                replies.append(client_task.result["bytes"])

            for name, request in coordinator.requests().items():
                task = Task(
                    TASK, Shareable({"bytes": request}), timeout=PATIENCE_SECONDS, result_received_cb=keep
                )
                self.send(task, fl_ctx, targets=[name])
            while self.get_num_standing_tasks() and not abort_signal.triggered:
                time.sleep(0.1)
            for reply in replies:
                coordinator.receive(reply)
            is_stuck = stage == (coordinator.round, coordinator.stage) and not coordinator.done
            if is_stuck and not coordinator.move_on():
                self.system_panic(f"the run cannot go on without {coordinator.missing}", fl_ctx)
                return

    def start_controller(self, fl_ctx):
        pass

    def stop_controller(self, fl_ctx):
        pass


class SecureExecutor(Executor):
    """`home` is the site's own folder, with its key and its copy of the agreement."""

    def __init__(self, home):
        super().__init__()
        self.home = home

    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        home = Path(self.home)
        agreement = securefed.Agreement.from_bytes((home / "agreement").read_bytes())
        identity, data = securefed.Identity.load(home / "identity.pem"), np.load(home / "data.npz")

        def fit(arrays, round):
            x, y, weights = data["x"], data["y"], arrays["weights"]
            for _ in range(20):
                weights -= 0.2 * x.T @ (x @ weights - y) / len(y)
            return {"weights": weights}, len(y)

        # FLARE may start an executor anew for each task, so the client keeps its state in a folder.
        with securefed.ArrayClient(agreement, identity, fit, folder=home / "run", allow=["no-dp"]) as client:
            reply = client.handle(shareable["bytes"])
            if client.error:
                (home / "error.txt").write_text(repr(client.error))  # FLARE can send its log to the server.
            if client.done:
                np.savez(home / "model.npz", **client.arrays())
        return Shareable({"bytes": reply})
