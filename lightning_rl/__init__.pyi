from .agents.bc import BC as BC
from .agents.dqn import DQN as DQN
from .agents.dreamerv3 import DreamerV3 as DreamerV3
from .agents.grpo import GRPO as GRPO
from .agents.iql import IQL as IQL
from .agents.ppo import PPO as PPO
from .agents.pqn import PQN as PQN
from .agents.sac import SAC as SAC
from .agents.td3 import TD3 as TD3
from .agents.td3bc import TD3BC as TD3BC
from .agents.tdmpc2 import TDMPC2 as TDMPC2
from .agents.torchrl import TorchRLModule as TorchRLModule, TorchRLParts as TorchRLParts
from .agents.variants import (
    A2C as A2C,
    DDPG as DDPG,
    QRDQN as QRDQN,
    TQC as TQC,
    CrossQ as CrossQ,
    DroQ as DroQ,
    FastTD3 as FastTD3,
    Rainbow as Rainbow,
)
from .agents.xqc import XQC as XQC
from .buffers.base import Buffer as Buffer
from .callbacks.defaults import default_callbacks as default_callbacks
from .callbacks.imagination import ImaginationRecorder as ImaginationRecorder
from .callbacks.progress import FramesProgressBar as FramesProgressBar
from .callbacks.video import VideoRecorder as VideoRecorder
from .cli.sweep.command import sweep as sweep
from .cli.training import RLCLI as RLCLI
from .collect.source import Request as Request, Source as Source
from .core.fields import Step as Step
from .core.names import Component as Component, resolve_component as resolve_component
from .core.ranks import Ranks as Ranks
from .datamodule import RLDataModule as RLDataModule
from .datasets.dataset import read_dataset as read_dataset
from .entities.attention_model import AttentionModel as AttentionModel
from .entities.encoders import (
    ItemFeatures as ItemFeatures,
    MessagePassing as MessagePassing,
    SetAttention as SetAttention,
)
from .entities.instances import Instances as Instances
from .entities.tsp import TSP as TSP
from .errors import (
    ConfigError as ConfigError,
    RLError as RLError,
    check_int as check_int,
    check_range as check_range,
    require as require,
)
from .extension import Cycle as Cycle, Extension as Extension
from .extensions.anchor import Anchor as Anchor
from .extensions.correlated_noise import CorrelatedNoise as CorrelatedNoise
from .extensions.imitation import Imitation as Imitation
from .extensions.lagrangian import Lagrangian as Lagrangian
from .extensions.periodic_reset import PeriodicReset as PeriodicReset
from .extensions.random_shift import RandomShift as RandomShift
from .extensions.rnd import RND as RND
from .language.actor import LanguageModel as LanguageModel
from .language.arithmetic import ArithmeticEnv as ArithmeticEnv
from .language.generation import ReplyGenerator as ReplyGenerator
from .language.prompts import PromptEnv as PromptEnv
from .losses.grpo import (
    group_advantages as group_advantages,
    token_kl as token_kl,
    token_surrogate as token_surrogate,
)
from .losses.latent import balanced_kl as balanced_kl, mix_uniform as mix_uniform
from .losses.minibatch import whole_minibatch as whole_minibatch
from .losses.offline import advantage_weight as advantage_weight, expectile_error as expectile_error
from .losses.ppo import clipped_surrogate as clipped_surrogate, value_error as value_error
from .losses.reduction import standardize as standardize, weighted_mean as weighted_mean
from .losses.symlog import symexp as symexp, symlog as symlog
from .module import RLModule as RLModule
from .multiagent.mixing import QMIX as QMIX, VDN as VDN
from .multiagent.team import Team as Team
from .multiagent.tuples import TupleAgents as TupleAgents
from .needs import Criterion as Criterion, Needs as Needs, Sequences as Sequences, Window as Window
from .networks.actors import Decision as Decision, Explorer as Explorer, StatefulActor as StatefulActor
from .networks.attention import Attention as Attention
from .networks.autoencoder import Decoder as Decoder, Embedder as Embedder
from .networks.bodies import MLP as MLP, SimBa as SimBa, initialize_orthogonally as initialize_orthogonally
from .networks.builder import Actor as Actor, Networks as Networks
from .networks.critics import (
    Atoms as Atoms,
    CriticHead as CriticHead,
    Quantiles as Quantiles,
    Scalar as Scalar,
    TwoHot as TwoHot,
)
from .networks.distributions import Distribution as Distribution
from .networks.encoders import (
    BoardCNN as BoardCNN,
    ImpalaCNN as ImpalaCNN,
    KeypointCNN as KeypointCNN,
    MLPEncoder as MLPEncoder,
    NatureCNN as NatureCNN,
)
from .networks.heads import (
    BoundedGaussianHead as BoundedGaussianHead,
    CategoricalHead as CategoricalHead,
    DeterministicHead as DeterministicHead,
    GaussianHead as GaussianHead,
    TanhGaussianHead as TanhGaussianHead,
    stochastic_head as stochastic_head,
)
from .networks.layers import SimNorm as SimNorm
from .networks.memory import GRU as GRU, LSTM as LSTM
from .networks.modes import Mode as Mode
from .networks.network import Network as Network
from .networks.normalizers import (
    Moments as Moments,
    ObservationNormalizer as ObservationNormalizer,
    ReturnScale as ReturnScale,
)
from .networks.planning import MPPI as MPPI
from .networks.pretrained import Pretrained as Pretrained
from .networks.rssm import RSSM as RSSM
from .networks.target import Average as Average, Target as Target
from .networks.values import QNetwork as QNetwork
from .postproc.chain import ClipReward as ClipReward, Postproc as Postproc
from .postproc.returns import gae as gae, lambda_returns as lambda_returns, vtrace as vtrace
from .robots.flow import FlowPolicy as FlowPolicy
from .robots.qchunking import QChunking as QChunking
from .robots.wrappers import BestReward as BestReward
from .schedules import Schedule as Schedule, Scheduled as Scheduled
from .specs import EnvSpec as EnvSpec, Space as Space
from .tools.converting import convert as convert
from .tools.datasets import collect_dataset as collect_dataset
from .tools.diagnosing import diagnose as diagnose
from .tools.exporting import export as export
from .tools.recording import record as record
from .tools.reporting import report as report
from .tools.solving import best_episodes as best_episodes
from .trainer.backend import StrategyBackend as StrategyBackend
from .update.backend import GradientBackend as GradientBackend
from .update.objective import Loss as Loss, Objective as Objective
from .update.observations import by_observation as by_observation
from .workers.cpus import Role as Role, Roles as Roles

__version__: str
