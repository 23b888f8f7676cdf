"""Fits linear_drafter.py's matrix by ridge regression, on text that the target samples for itself.

python examples/fit_linear_drafter.py smollm2 linear.safetensors
python -m spec.run --config-dir examples task=bench target=smollm2 drafter=linear
"""

import sys

import torch
from linear_drafter import features
from safetensors.torch import save_file

from spec import Engine, Sampling

target, path = sys.argv[1:]
engine = Engine.load(target, None, batch_size=32)
requests = [engine.add([1], Sampling(max_new_tokens=128, temperature=0.8, seed=seed)) for seed in range(96)]
while engine.step():
    pass

inputs, outputs = [], []
for request in requests:
    embeddings, states = engine.hidden_states(request.prompt_ids + request.token_ids, [0, engine.sizes.depth]).unbind(1)
    inputs.append(features(states[:-1], embeddings[1:]))
    outputs.append(torch.nn.functional.rms_norm(states[1:], states.shape[-1:]))
x, y = torch.cat(inputs), torch.cat(outputs)
weight = torch.linalg.solve(x.T @ x + 10 * torch.eye(x.shape[1]), x.T @ y)
save_file({"weight": weight.T.contiguous()}, path)
