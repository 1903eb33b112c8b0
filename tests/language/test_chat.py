"""Conversations as token ids."""

import gymnasium as gym
import pytest
import tokenizers
import transformers

from lightning_rl import BC, PPO, ConfigError
from lightning_rl.language.chat import Chat
from lightning_rl.language.tokens import padded, unpadded
from tests.helpers import fit
from tests.language.tiny import END, TEMPLATE, Calculator, actor, grpo, ids, on_prompts, ready, save_model

ASKING = ["<end>", "\n", "<assistant>"]


def test_a_reply_keeps_its_ids_over_turns_and_one_that_was_cut_off_is_closed(model):
    chat, state = actor(model).codec, {}
    first = ids("<user>", "ab", *ASKING)
    assert unpadded(chat.encode("ab", state)) == first
    assert chat.decode(padded(ids("a", "b", "<end>"), 4), state) == "ab"
    second = first + ids("a", "b", "<end>", "\n", "<tool>", "7", *ASKING)
    assert unpadded(chat.encode([{"role": "tool", "content": "7"}], state)) == second
    assert not state["is_cut_off"]
    assert chat.decode(padded(ids("<tool>", "x", "x", "x"), 4), state) == "<tool>xxx"
    assert state["is_cut_off"]
    third = second + ids("<tool>", "x", "x", "x", "<end>", "\n", "<user>", "y", *ASKING)
    assert unpadded(chat.encode("y", state)) == third


def test_a_model_without_a_template_goes_on_from_the_text():
    chat, state = actor(save_model("model", template=None)).codec, {}
    assert unpadded(chat.encode("xy", state)) == ids("x", "y")
    chat.decode(padded(ids("z", "<end>"), 4), state)
    assert unpadded(chat.encode("k", state)) == ids("x", "y", "z", "<end>", "k")


def test_rows_of_several_turns_hold_the_sampled_ids_and_only_replies_are_actions(model):
    chunks = []
    fit(grpo(model), Calculator, 16, postproc=[lambda chunk: chunks.append(chunk.clone()) or chunk])
    followed = 0
    for episode in chunks[0]:
        rows = episode[episode["valid"][:, 0]]
        for turn in range(1, len(rows)):
            before, reply = (unpadded(rows[key][turn - 1]) for key in ("observation", "action"))
            closing = [] if reply[-1] == END else [END]
            added = closing + ids("\n", "<tool>", str(turn), *ASKING)
            assert unpadded(rows["observation"][turn]) == before + reply + added
            followed += 1
    assert followed > 3


def test_act_gives_text_and_remembers_a_conversation_in_its_state(model):
    agent, state = ready(model), {}
    first = agent.act("q1", state=state)
    assert isinstance(first, str) and agent(["q1", "other"])[0] == first == agent.act("q1")
    before = list(state["tokens"])
    agent.act("more", state=state)
    assert state["tokens"][: len(before)] == before and len(state["tokens"]) > len(before) + 4
    assert len({agent.act("q1", deterministic=False) for _ in range(5)}) > 1
    for call, message in [
        (lambda: agent.act(3), "must be a string, or a list of messages"),
        (lambda: agent("q1"), "takes a list"),
        (lambda: agent.predict(["q1"]), "predict gives tensors"),
        (lambda: agent.act("x" * 60), "has 64 tokens, and max_prompt_tokens is 48"),
    ]:
        with pytest.raises(ConfigError, match=message):
            call()


@pytest.mark.parametrize("held_out", [False, True])
def test_too_long_a_prompt_is_refused_before_training(model, held_out):
    options = on_prompts(prompts=["a", "b", "x" * 60])
    if held_out:
        options = on_prompts(test_envs={"long": {"env_kwargs": options["env_kwargs"]}})
    with pytest.raises(ConfigError, match=r"prompts\[2\]: .*'xxxx.* has 64 tokens"):
        fit(grpo(model), frames=8, **options)


def test_too_long_a_conversation_is_truncated_with_a_warning(model):
    env = actor(model, max_prompt_tokens=12).codec.wrap(Calculator())
    env.reset(seed=0)
    with pytest.warns(UserWarning, match="has 15 tokens, and max_prompt_tokens is 12.*truncated"):
        _, _, terminated, truncated, info = env.step(padded(ids("x", "y", "<end>"), 4))
    assert (terminated, truncated) == (False, True)
    assert info == {"reply_tokens": 3, "cut_off": 0, "too_long": True}


def test_what_cannot_work_with_text_is_refused(model):
    def vector():
        return gym.vector.SyncVectorEnv([Calculator])

    for agent, options, message in [
        (grpo(model), {"env": "CartPole-v1"}, "needs an env whose observation_space is Text"),
        (grpo(model), {"env": vector}, "single Gymnasium Env"),
        (PPO(), {"env": Calculator}, "Text space, so give the agent an actor that reads it"),
        (PPO(actor=actor(model)), {"env": Calculator}, "critic of PPO cannot read"),
        (grpo(model, normalize_observations="all"), {"env": Calculator}, "normalize_observations does not"),
        (grpo(model, memory="GRU"), {"env": Calculator}, "memory or share_encoder does not"),
        (BC(actor=actor(model)), {"env": None, "dataset": "d.jsonl", "held_out": 0.2}, "held_out"),
    ]:
        with pytest.raises(ConfigError, match=message):
            fit(agent, frames=8, test_episodes=0, **options)


def test_a_role_that_the_template_leaves_out_is_refused():
    template = TEMPLATE.replace("in messages", "in messages if m.role != 'tool'")
    chat, state = actor(save_model("model", template=template)).codec, {}
    chat.encode("x", state)
    chat.decode(padded([END], 4), state)
    for own in (state, {}):
        with pytest.raises(ConfigError, match="leaves out the tool message"):
            chat.encode([{"role": "user", "content": "x"}, {"role": "tool", "content": "x"}], own)


def test_a_template_gets_the_same_date_on_any_day():
    template = "{{ strftime_now('%d %m %Y') if strftime_now is defined }}" + TEMPLATE
    tokens = unpadded(actor(save_model("model", template=template)).codec.encode("x", {}))
    assert tokens == ids(*"01 01 2026", "<user>", "x", *ASKING)


def test_sentencepiece_neither_adds_a_space_to_a_reply_nor_drops_one():
    words = ["</s>", "▁", "\n", "a", "=", "4"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({word: n for n, word in enumerate(words)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    chat = Chat(transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>"), [], 6, 16, 4)
    for reply, tokens in {"4": [5, 0], " 4": [1, 5, 0]}.items():
        chat.encode("a=", state := {})
        assert unpadded(action := chat.logged_reply(reply)) == tokens
        assert chat.decode(action, state) == reply
        assert unpadded(chat.encode("a", state)) == [1, 3, 4, *tokens, 3]


def test_text_that_spells_a_special_token_stays_text(model):
    chat, state = actor(model, max_new_tokens=8).codec, {}
    spelt = ["<unknown>", *"end", "<unknown>"]  # The tokenizer has no angle brackets.
    assert unpadded(chat.encode("<end>", state)) == ids("<user>", *spelt, *ASKING)
    reply = chat.logged_reply("<tool><end>")
    assert unpadded(reply) == ids("<tool>", *spelt, "<end>")
    chat.decode(reply, state)
    assert unpadded(chat.encode("<end>", state))[-9:] == ids("<user>", *spelt, *ASKING)


@pytest.mark.parametrize(
    "option", [{"hidden": [8]}, {"activation": "ELU"}, {"network": "MLP"}, {"encoders": {"x": "Flatten"}}]
)
def test_options_of_the_usual_networks_are_refused(model, option):
    for make in (lambda: grpo(model, **option), lambda: BC(actor=actor(model), **option)):
        with pytest.raises(ConfigError, match=f"{min(option)} does not apply .* LanguageModel"):
            make()
