"""Feed a Spectrum from a training loop of your own, to see which channels correlate with errors."""

import digits
import torch
from torch import nn

import dnnfl_fast as dnnfl

(images, labels), _ = digits.load_data()
model = digits.build_model()
optimizer = torch.optim.Adam(model.parameters(), lr=0.004)

for epoch in range(4):
    spectrum = dnnfl.Spectrum(unit="channel")
    with spectrum.attach(model, ["layer2", "layer3", "layer4"]) as recorder:
        for rows in torch.randperm(len(images)).split(50):
            outputs = model(images[rows])
            recorder.update(failed=outputs.argmax(1) != labels[rows])
            optimizer.zero_grad()
            nn.functional.cross_entropy(outputs, labels[rows]).backward()
            optimizer.step()
    print(f"Epoch {epoch}: {spectrum.failed} errors")
    for suspect in spectrum.top(2, "ochiai"):
        print(f"  {suspect.layer} channel {suspect.index[0]}: {suspect.score:.3f}")
