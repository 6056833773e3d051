"""The paper models in plain PyTorch, and the recipe that trains them. Shares no code with the engine."""
