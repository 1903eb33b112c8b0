"""From Stable-Baselines3's files to ours."""

import pathlib

from lightning_rl.checkpoint.io import write_files
from lightning_rl.core import configs
from lightning_rl.errors import ConfigError, local_path
from lightning_rl.tools.paths import PathLike
from lightning_rl.tools.sb3_models import convert_model
from lightning_rl.tools.sb3_settings import ALGORITHMS, zoo_config


def convert(
    source: PathLike,
    output: PathLike,
    *,
    env: str | None = None,
    algorithm: str | None = None,
    statistics: PathLike | None = None,
) -> str:
    """Turn a Stable-Baselines3 model into a checkpoint that acts alike, or an RL Zoo entry into a config.

    Nothing is unpickled. The checkpoint's actions are compared with those of the model's own weights before
    it is written. The result says what could not be carried over.

    Args:
        source: The .zip of a PPO, A2C, SAC, TD3, DDPG or DQN with an MlpPolicy, or a .yml of the RL Zoo.
        output: The checkpoint or the config. It must not exist yet.
        env: For a .yml: the entry. For a .zip: an env id to store, so that `test` and `record` know it.
        algorithm: For a .yml that is not named after it, as ppo.yml is.
        statistics: For a model that was trained under VecNormalize: an .npz with the `mean` and `var` of
            its `obs_rms`, its `clip_obs` and its `epsilon`; or `none` if it did not normalise observations.
    """
    path, target = pathlib.Path(source), local_path("output", output)
    zipped = path.with_name(f"{path.name}.zip")  # As `model.save("name")` writes it.
    if not path.exists() and zipped.exists():
        path = zipped
    if target.exists():
        raise ConfigError(f"output: {output} exists already. Choose another name, or delete it.")
    if path.suffix.lower() in (".yml", ".yaml"):
        if statistics:
            raise ConfigError("statistics applies to a model, not to an RL Zoo entry.")
        name = (algorithm or path.stem).lower()
        if name not in ALGORITHMS:
            raise ConfigError(f"algorithm must be one of {', '.join(ALGORITHMS)}, got {name}.")
        config, lost = zoo_config(name, configs.read(str(path)), env)
        notes = "".join(f"# Not carried over: {' '.join(line.split())}\n" for line in lost)
        write_files({target: (notes + configs.dump(config)).encode()})
    elif algorithm:
        raise ConfigError("algorithm applies to an RL Zoo entry. A model names its own.")
    else:
        lost = convert_model(path, target, env, statistics)
    return "\n".join(f"Not carried over: {line}" for line in lost) or "Every setting was carried over."
