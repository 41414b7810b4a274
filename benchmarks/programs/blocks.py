"""Two transformer blocks under torch.compile, forward and backward."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.projection = nn.Linear(width, 3 * width)
        self.mixer = nn.Sequential(nn.Linear(width, 1024), nn.GELU(), nn.Linear(1024, width))

    def forward(self, x):
        query, key, value = self.projection(self.norms[0](x)).chunk(3, -1)
        x = x + (query @ key.mT / 16).softmax(-1) @ value
        return x + self.mixer(self.norms[1](x))


def main():
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block()).cuda()
    loss = torch.compile(model)(torch.randn(8, 128, 256, device="cuda")).square().mean()
    loss.backward()
    print(f"{loss.item():.3f} {model[0].projection.weight.grad.norm().item():.3f}")


if __name__ == "__main__":
    main()
