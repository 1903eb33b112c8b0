"""Log-probabilities and replies, against transformers run on one unpadded sequence at a time."""

import collections
import json
import pathlib
import shutil

import pytest
import torch
import transformers
from hypothesis import given, strategies as st

from lightning_rl import ConfigError, ReplyGenerator
from lightning_rl.language import scoring
from lightning_rl.language.packing import pack
from lightning_rl.language.tokens import unpadded
from tests.helpers import mostly_slow
from tests.language.tiny import END, TEMPLATE, WORDS, actor, array, ready, save_model

PROMPTS = [[2, 7, 8, 9], [2, 7, 8, 9], [2, 7, 8, 9], [2, 7, 11, 12, 13, 14, 15], [2, 7, 8, 9, 20, END, 5]]
REPLIES = [[20, END], [20, END], [20, 21, 22, 23], [END], [9, 9, END]]
KINDS = {
    "llama": {},
    "gpt2": {"usual": False, "n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.3},
    "mistral": {"sliding_window": 3},
    "qwen3": {},
    "gemma2": {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
    "bloom": {"usual": False, "hidden_size": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.3},
    "lfm2": {"usual": False, "hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "intermediate_size": 32}
    | {"initializer_range": 0.3},
    "mamba": {"usual": False, "hidden_size": 16, "num_hidden_layers": 2},
}


def plain_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


def next_log_probs(plain, tokens, temperature=1.0):
    return (plain(torch.tensor([tokens])).logits[0, -1] / temperature).log_softmax(-1)


def replies_of(agent, prompts):
    return agent.actor({"observation": array(prompts, 48)})


@pytest.mark.parametrize(
    ("kind", "pieces"),
    mostly_slow([("llama", 1), *((k, 7) for k in KINDS)], [("llama", 1), ("llama", 7), ("mistral", 7)]),
)
def test_scores_gradients_and_replies_are_those_of_single_sequences(kind, pieces, monkeypatch):
    monkeypatch.setattr(scoring, "_LOGITS_PER_ROW", 4 * len(WORDS) / pieces + 0.01)
    folder = save_model("model", kind, **KINDS[kind])
    agent, plain = ready(folder, temperature=0.7).train(), plain_model(folder)
    assert agent.actor.scorer.pieces == pieces
    policy = replies_of(agent, PROMPTS)
    log_probs, mask = policy.token_log_probs(array(REPLIES, 4).float())
    wanted, entropies = torch.zeros(5, 4), torch.zeros(5)
    for row, (prompt, reply) in enumerate(zip(PROMPTS, REPLIES, strict=True)):
        for t, token in enumerate(reply):
            following = next_log_probs(plain, prompt + reply[:t], 0.7)
            wanted[row, t] = following[token]
            entropies[row] -= (following.exp() * following).sum().item() / len(reply)
    assert mask.sum(1).tolist() == [2, 2, 4, 1, 3]  # The end token counts, though it is also the pad token.
    torch.testing.assert_close(log_probs, wanted, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(policy.entropy(), entropies, atol=1e-4, rtol=1e-4)
    weights = torch.arange(20.0).view(5, 4) / 20
    ours, theirs = (
        torch.autograd.grad((values * weights).sum(), list(module.parameters()))
        for values, module in ((log_probs, agent.actor), (wanted, plain))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)

    for prompt, reply in zip(PROMPTS, map(unpadded, policy.mode()), strict=True):
        assert reply == [next_log_probs(plain, prompt + reply[:t]).argmax() for t in range(len(reply))]
        assert END not in reply[:-1] and (reply[-1] == END or len(reply) == 4)


def test_samples_follow_the_temperature_and_not_the_models_generation_config(model):
    agent, plain, rows = ready(model, temperature=0.6, max_new_tokens=2), plain_model(model), 6000
    torch.manual_seed(0)
    drawn = replies_of(agent, PROMPTS[2:4] * rows).sample()
    for prompt, replies in zip(PROMPTS[2:4], (drawn[::2], drawn[1::2]), strict=True):
        counts = collections.Counter(map(tuple, replies.tolist()))
        assert len({first for first, _ in counts}) > 10
        for reply, count in counts.most_common(8):
            tokens = [token for token in reply if token >= 0]
            each = (next_log_probs(plain, prompt + tokens[:t], 0.6)[x] for t, x in enumerate(tokens))
            expected = rows * sum(each).exp().item()
            assert abs(count - expected) < 4.5 * expected**0.5


def test_shared_tokens_are_computed_once_and_logits_only_for_replies_in_pieces(model, monkeypatch):
    monkeypatch.setattr(scoring, "_LOGITS_PER_ROW", 2 * len(WORDS))
    agent, seen = ready(model), collections.defaultdict(list)
    for name in ("model.layers.0", "lm_head"):
        layer = agent.actor.model.get_submodule(name)
        layer.register_forward_pre_hook(lambda _, x, name=name: seen[name].append(x[0].shape[:-1].numel()))
    replies_of(agent, PROMPTS).log_prob(array(REPLIES, 4))
    assert seen == {"model.layers.0": [16], "lm_head": [4, 4]}  # Of 33 tokens, and 12 of replies.
    seen.clear()
    replies_of(agent, PROMPTS[3:4]).log_prob(array(REPLIES[3:4], 4))
    assert seen == {"model.layers.0": [7], "lm_head": [1, 0]}  # As many calls, for sharded layers.
    seen.clear()
    replies_of(agent, PROMPTS).sample()
    assert seen["model.layers.0"][:2] == [2, 3 * 5]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=12), st.booleans())
def test_each_packed_token_sees_just_its_own_sequence(sequences, branch):
    sequences = [[token for token in tokens for _ in range(40)] for tokens in sequences]  # For several trees.
    packed = pack(sequences, torch.device("cpu"), branch=branch)
    (trees, width), mask = packed.ids.shape, packed.attention_mask(torch.float32)
    assert branch or mask is None
    sees = torch.ones(trees, width, width).tril().bool() if mask is None else mask[:, 0] == 0
    assert sees.any(-1).all()
    for tokens, path in zip(sequences, packed.paths, strict=True):
        assert packed.ids.flatten()[path].tolist() == tokens
        assert packed.positions.flatten()[path].tolist() == list(range(len(tokens)))
        wanted = torch.zeros(len(path), width, dtype=torch.bool)
        wanted[:, [place % width for place in path]] = torch.ones(len(path), len(path)).tril().bool()
        assert torch.equal(sees.flatten(0, 1)[path], wanted)


def test_the_reference_is_the_base_model(model):
    agent, whole, action = ready(model, lora=2), ready(model), array(REPLIES, 4)
    assert whole.actor.reference() is None
    trained = [parameter for parameter in agent.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.detach().add_(0.1)
    trained[0].requires_grad_(False)
    moved, base = (replies_of(each, PROMPTS).log_prob(action) for each in (agent, whole))
    with agent.actor.reference():
        torch.testing.assert_close(replies_of(agent, PROMPTS).log_prob(action), base)
    assert torch.equal(replies_of(agent, PROMPTS).log_prob(action), moved) and not moved.allclose(base)
    assert [parameter.requires_grad for parameter in trained[:2]] == [False, True]


class Parrot(ReplyGenerator):
    def __init__(self, times=1):
        self.times = times

    def generate(self, actor, prompts, temperature):
        return [[prompt[1]] * self.times + [END] for prompt in prompts]


def test_a_generator_takes_the_place_of_ours(model):
    assert ready(model, generator={"class": Parrot, "times": 3})(["k", "m"]) == ["kkk", "mmm"]
    with pytest.raises(ConfigError, match="Parrot must give 1 to 4 token ids"):
        ready(model, generator=Parrot(4)).act("k")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": 0}, "lora must be a whole number"),
        ({"lora_modules": ["q_proj"]}, "lora_modules needs lora"),
        ({"lora": 2, "lora_modules": ["q_proj", "w_proj"]}, "no layer called w_proj"),
        ({"temperature": 0}, "temperature must be"),
        ({"max_new_tokens": 2040}, "add up to 2,088, and .* reads at most 2,048"),
        ({"revision": "main"}, "is a folder"),
    ],
)
def test_bad_arguments_are_named(model, options, message):
    with pytest.raises(ConfigError, match=message):
        ready(model, **options)


def edit_config(folder, **changes):
    path = pathlib.Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_no_code_of_a_model_runs(monkeypatch):
    folder = save_model("model")
    edit_config(folder, attn_implementation="someone/kernel")
    assert ready(folder).actor.model.config._attn_implementation == "sdpa"
    pathlib.Path(folder, "own.py").write_text("open('ran', 'w')")
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})
    monkeypatch.setenv("LIGHTNING_RL_TRUST_REMOTE_CODE", "another/model")
    with pytest.raises(ConfigError, match="comes with code of its own"):
        actor(folder)
    assert not pathlib.Path("ran").exists()


def test_files_that_are_no_whole_model_are_refused():
    edit_config(folder := save_model("model"), num_hidden_layers=3)
    with pytest.raises(ConfigError, match=r"no weights for model\.layers\.2"):
        ready(folder)
    pathlib.Path("empty").mkdir()
    for name, message in {"empty": "load .*empty", "./none": "no folder", "": "needs a name"}.items():
        with pytest.raises(ConfigError, match=message):
            actor(name)


@pytest.mark.parametrize("lora", [None, 2])
def test_an_export_stops_at_the_templates_end_token(lora):
    folder = save_model("model", template=TEMPLATE.replace("<end>", "<tool>"))
    ready(folder, lora=lora).actor.export("out")
    config = (
        transformers.GenerationConfig.from_pretrained("out") if lora else plain_model("out").generation_config
    )
    assert config.eos_token_id == [END, WORDS.index("<tool>")]


@pytest.mark.parametrize("shard", ["1GB", "8KB"])
def test_an_adapter_is_tied_to_the_files_that_are_loaded_or_to_their_commit(shard):
    def base(seed):
        plain = plain_model(save_model("model", seed=seed))
        plain.save_pretrained("weights", max_shard_size=shard)
        pathlib.Path("model/model.safetensors").unlink()
        shutil.copytree("weights", "model", dirs_exist_ok=True)
        return ready("model", lora=2).actor

    state = base(0).get_extra_state()
    pathlib.Path("model/consolidated.safetensors").write_text("other")
    ready("model", lora=2).actor.set_extra_state(state)
    with pytest.raises(ConfigError, match="the saved adapter is for"):
        (other := base(1)).set_extra_state(state)
    other._files.revision = state["revision"] = "a" * 40
    other.set_extra_state(state)
