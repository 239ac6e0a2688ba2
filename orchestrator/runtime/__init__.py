"""The compiled module: guards, replay and loading. A hit imports neither Dynamo nor Inductor."""
