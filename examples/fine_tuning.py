"""Why did a fine-tuned ResNet lose accuracy? Compare it with the model that it started from."""

import copy

import digits

import dnnfl_fast as dnnfl

train, test = digits.load_data()
base = digits.train_model(digits.build_model(), train)

# The fault: the weights are frozen, but batch normalization adapts to the low-contrast images.
tuned = copy.deepcopy(base).requires_grad_(False)
tuned.fc.requires_grad_(True)
digits.train_model(tuned, (0.4 + 0.6 * train[0], train[1]), epochs=2)
before, after = (digits.compute_accuracy(model, test) for model in (base, tuned))
print(f"Before: {before:.1%}. After: {after:.1%}.")

result = dnnfl.localize(tuned, test, reference=base)
print(result.summary)

repair = dnnfl.repair(tuned, train, reference=base, steps=30, baselines=False)
print(repair.summary)
repaired = repair.apply(tuned)
print(f"Repaired: {digits.compute_accuracy(repaired, test):.1%}.")
