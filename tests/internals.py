"""The ways in which tests reach behind an agent or a data module."""


def internals(thing):
    return thing._rl_internals


def engine_of(agent):
    return agent._rl_fit.optimization.engine


def pool_of(data):
    return internals(data).pipeline.curriculum
