"""The adapter for torch.compile: the graphs and tunings of Inductor and AOTAutograd."""
