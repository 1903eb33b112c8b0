"""The ways in which tests reach behind an agent or a data module."""


def internals(thing):
    return thing


def engine_of(agent):
    return agent._run.engine


def pool_of(data):
    return data.pipeline.pool
