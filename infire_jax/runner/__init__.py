"""Runs steps on a mesh: their inputs, the jitted programs, the pipeline's stages and the sampler."""
