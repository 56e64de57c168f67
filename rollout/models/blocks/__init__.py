"""The blocks that a layer of our decoder is made of. Each names its weights, and adds a branch to the residual."""
