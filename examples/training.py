"""Trains a small model whose activation is a pair of kernels, one forward and one backward, under torch.compile."""

import torch

import tilebridge
import tilebridge.language as T

BLOCK = 1024


@tilebridge.jit
def swiglu(Gate, Up):
    n = T.dynamic("n")
    Gate: T.Tensor((n,), "float32")
    Up: T.Tensor((n,), "float32")
    Out = T.empty((n,), "float32")
    with T.Kernel(T.ceildiv(n, BLOCK)) as block:
        for i in T.Parallel(BLOCK):
            at = block * BLOCK + i
            Out[at] = Gate[at] * T.sigmoid(Gate[at]) * Up[at]
    return Out


@tilebridge.jit
def swiglu_gradients(Gate, Up, Gradient):
    n = T.dynamic("n")
    Gate: T.Tensor((n,), "float32")
    Up: T.Tensor((n,), "float32")
    Gradient: T.Tensor((n,), "float32")
    ForGate, ForUp = T.empty((n,), "float32"), T.empty((n,), "float32")
    with T.Kernel(T.ceildiv(n, BLOCK)) as block:
        for i in T.Parallel(BLOCK):
            at = block * BLOCK + i
            opened = T.sigmoid(Gate[at])
            ForGate[at] = Gradient[at] * Up[at] * opened * (1 + Gate[at] * (1 - opened))
            ForUp[at] = Gradient[at] * Gate[at] * opened
    return ForGate, ForUp


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return swiglu(gate.flatten(), up.flatten()).view(gate.shape)

    @staticmethod
    def backward(ctx, gradient):
        gate, up = ctx.saved_tensors
        for_gate, for_up = swiglu_gradients(gate.flatten(), up.flatten(), gradient.contiguous().flatten())
        return for_gate.view(gate.shape), for_up.view(gate.shape)


class Model(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.gate, self.up, self.down = torch.nn.Linear(2, 32), torch.nn.Linear(2, 32), torch.nn.Linear(32, 1)
        self.activation = activation

    def forward(self, x):
        return self.down(self.activation(self.gate(x), self.up(x)))


def fused(gate, up):
    return SwiGLU.apply(gate, up)


def train(device, activation=fused, steps=100, backend="inductor"):
    """Learns the product of two numbers. Returns the loss of each step."""
    torch.manual_seed(0)
    model, x = Model(activation).to(device), torch.randn(256, 2).to(device)
    predict = torch.compile(model, fullgraph=True, backend=backend)
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(steps):
        loss = torch.nn.functional.mse_loss(predict(x), x.prod(1, keepdim=True))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    losses = train("cuda" if torch.cuda.is_available() else "cpu")
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.5f}.")
