"""The parts of the back end that serve Dynamo: AOTAutograd, the cache, and running in eager."""
