"""Train a softmax classifier in pure CuPy, on labels that start at 1.

Without the check, CuPy wraps label 3 around to class 0, and the model learns every class under a wrong number.
"""

import cupy as cp
import numpy as np

import gpuguard

gpuguard.install(checks=["cupy"])

CLASSES = 3
points = np.random.default_rng(0).normal(size=(300, 4))
features = cp.asarray(points)
labels = cp.asarray(points[:, :CLASSES].argmax(axis=1) + 1)  # They are 1, 2 and 3, as in many data files.


def train(features, labels):
    """Return the weights after some steps of gradient descent."""
    rows = cp.arange(len(labels))
    weights = cp.zeros((features.shape[1], CLASSES))
    for step in range(30):
        logits = features @ weights
        exponentials = cp.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities = exponentials / exponentials.sum(axis=1, keepdims=True)
        loss = -cp.log(probabilities[rows, labels]).mean()
        errors = probabilities - cp.eye(CLASSES)[labels]
        weights = weights - features.T @ errors / len(labels)
        if step % 10 == 0:
            print(f"step {step}: loss {float(loss):.3f}")
    return weights


try:
    train(features, labels)
except gpuguard.OutOfRangeError as error:
    print(f"{error}\n\nTraining again, with 1 subtracted from each label.")

labels = labels - 1
weights = train(features, labels)
accuracy = ((features @ weights).argmax(axis=1) == labels).mean()
print(f"Finished with accuracy {float(accuracy):.0%}.")
