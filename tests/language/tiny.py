"""A model and a tokenizer made from a config, and envs for them."""

import string

import gymnasium as gym
import tokenizers
import torch
import transformers

from lightning_rl import GRPO, LanguageModel, PromptEnv
from lightning_rl.language.tokens import padded
from tests.helpers import built

SPECIAL = ["<end>", "<system>", "<user>", "<assistant>", "<tool>", "<unknown>"]
#: "ab" has a token of its own, so the tokens "a" and "b" would not survive being decoded and encoded.
WORDS = [*SPECIAL, *string.ascii_lowercase, *string.digits, " ", "\n", "ab"]
END = 0
TEMPLATE = (
    "{% for m in messages %}{{ '<' + m.role + '>' + m.content + '<end>\n' }}{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
PROMPTS = [{"prompt": "x" * (1 + n % 3) + str(n), "answer": n} for n in range(6)]


def ids(*words):
    return [WORDS.index(word) for word in words]


def save_model(folder, kind="llama", template=TEMPLATE, seed=0, **options):
    """Its pad token is its end token, it has dropout, and its generation_config would distort sampling."""
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b")], unk_token="<unknown>"))
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", chat_template=template
    ).save_pretrained(folder)
    tokens = {"vocab_size": len(WORDS), "eos_token_id": END, "bos_token_id": END, "pad_token_id": None}
    sizes = SIZES | {"attention_dropout": 0.5} if options.pop("usual", True) else {}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(kind, **sizes | tokens | options)
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=2.0)
    model.save_pretrained(folder)
    return str(folder)


def actor(folder, **options):
    return LanguageModel(folder, **{"max_new_tokens": 4, "max_prompt_tokens": 48} | options)


def grpo(folder, lora=2, lr=1e-2, **options):
    return GRPO(actor=actor(folder, lora=lora), lr=lr, **options)


def ready(folder, **options):
    """An agent with its networks."""
    made = actor(folder, **options)
    return built(GRPO(actor=made), *made.codec.spaces())


def array(sequences, width):
    return torch.stack([torch.from_numpy(padded(tokens, width)) for tokens in sequences])


def letters(reply, row):
    return sum(map(str.isalpha, reply)) / 10


def on_prompts(reward=letters, prompts=PROMPTS, **options):
    """The env and the data's options, for `fit`."""
    return {"env": PromptEnv, "env_kwargs": {"prompts": prompts, "reward": reward}, "group_size": 4} | options


class Calculator(gym.Env):
    """Answers with a tool's result. A reply of odd length, or the third, ends the episode."""

    observation_space = action_space = gym.spaces.Text(100)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turn = 0
        return f"q{self.np_random.integers(5)}", {}

    def step(self, reply):
        self.turn += 1
        result = [{"role": "tool", "content": str(self.turn)}]
        return result, letters(reply, None), self.turn == 3 or len(reply) % 2 == 1, False, {}
