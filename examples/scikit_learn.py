"""Three processes train one scikit-learn classifier, then score it together: python examples/scikit_learn.py

The data is scikit-learn's copy of the UCI handwritten digits. Each site has a third of it, with mostly
other digits than the rest. Pipes stand in for your transport.
"""

from multiprocessing import Pipe, Process

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split

import securefed

NAMES, DIGITS = ("north", "south", "west"), np.arange(10)


def classifier(arrays):
    model = SGDClassifier(loss="log_loss", learning_rate="constant", eta0=0.05, random_state=0)
    model.coef_, model.intercept_, model.classes_ = arrays["coef"], arrays["intercept"], DIGITS
    return model


def take_part(client, pipe):
    while not client.done:
        pipe.send_bytes(client.handle(pipe.recv_bytes()))
        if client.error:
            raise client.error


def site(number, pipe):
    images, digits = load_digits(return_X_y=True)
    own = np.array_split(np.argsort(digits, stable=True), len(NAMES))[number]
    x, test_x, y, test_y = train_test_split(images[own] / 16, digits[own], random_state=0)

    def fit(arrays, round):
        model = classifier(arrays).partial_fit(x, y, classes=DIGITS)
        return {"coef": model.coef_, "intercept": model.intercept_}, len(y)

    identity = securefed.Identity.generate()
    pipe.send(identity.public.text)
    # In earnest, the members now compare each agreement's fingerprint by another way.
    training, scoring = (securefed.Agreement.from_bytes(pipe.recv_bytes()) for _ in range(2))
    take_part(client := securefed.ArrayClient(training, identity, fit, allow=["no-dp"]), pipe)
    right = classifier(client.arrays()).predict(test_x) == test_y
    take_part(
        scorer := securefed.StatisticsClient(scoring, identity, {"right": right}, allow=["no-dp"]), pipe
    )
    found = scorer.statistics()
    print(f"{NAMES[number]}: accuracy {found.means['right']:.3f} on all sites' {found.count:.0f} test images")


def main():
    pipes, sites = {}, []
    for number, name in enumerate(NAMES):
        pipes[name], theirs = Pipe()
        sites.append(Process(target=site, args=(number, theirs), daemon=True))
        sites[-1].start()
        theirs.close()
    members = {name: pipe.recv() for name, pipe in pipes.items()}
    start = {"coef": np.zeros((10, 64)), "intercept": np.zeros(10)}
    agreements = [
        securefed.Agreement.for_arrays(start, members, rounds=30),
        securefed.Agreement.for_statistics(members, means=["right"]),
    ]
    for pipe in pipes.values():
        for agreement in agreements:
            pipe.send_bytes(agreement.to_bytes())
    for coordinator in map(securefed.Coordinator, agreements):
        while requests := coordinator.requests():
            for name, request in requests.items():
                pipes[name].send_bytes(request)
            for name in requests:
                coordinator.receive(pipes[name].recv_bytes())
    for process in sites:
        process.join()


if __name__ == "__main__":
    main()
