"""`paceline serve` over a real model, which then stands as the outside endpoint of an eval."""

import os
import re
import signal

import openai
import pytest

from tests.support.runs import Run, turns_of, wait_until

KEYED = os.environ | {"PACELINE_API_KEY": "sk-test"}
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def client(tmp_path_factory, tiny_model):
    with Run(tmp_path_factory.mktemp("serve"), tiny_model) as run:
        process = run.start(command="serve", env=KEYED)
        url = wait_until(lambda: re.search(r"^Serving .* at (\S+)$", run.output("serve"), re.MULTILINE))[1]
        with openai.OpenAI(base_url=url, api_key="sk-test") as client:
            yield client
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
        assert not run.folder.path.exists()


def ask(client, messages=HELLO, **fields):
    return client.chat.completions.create(
        model="m", messages=messages, extra_body={"return_token_ids": True}, **fields
    )


def test_it_samples_as_asked(client):
    def tokens(**fields):
        return ask(client, max_tokens=20, **fields).choices[0].token_ids

    assert tokens(temperature=0) == tokens(temperature=0) != tokens(seed=1)
    assert tokens(seed=1) == tokens(seed=1) != tokens(seed=2)
    assert len(tokens(temperature=0)) > 8  # the config's limit is only a default
    with pytest.raises(openai.BadRequestError, match="presence_penalty"):
        tokens(presence_penalty=1)
    with pytest.raises(openai.AuthenticationError):
        ask(client.with_options(api_key="sk-other"))


@pytest.mark.parametrize("headers", [{}, {"X-Session-ID": "mine"}])
def test_a_conversation_extends_its_sampled_ids(client, headers):
    first = ask(client, seed=3, extra_headers=headers)
    second = ask(client, [*HELLO, first.choices[0].message, *HELLO], extra_headers=headers)
    before = first.prompt_token_ids + first.choices[0].token_ids
    assert second.prompt_token_ids[: len(before)] == before


def test_the_responses_and_messages_apis_sample_what_chat_completions_do(client):
    chat = ask(client, max_tokens=20, temperature=0)
    response = client.responses.create(model="m", input="hello", max_output_tokens=20, temperature=0)
    body = {"model": "m", "messages": HELLO, "max_tokens": 20, "temperature": 0}
    message = client.post("/messages", body=body, cast_to=object)
    assert response.output_text == message["content"][-1]["text"] == chat.choices[0].message.content
    assert response.usage.input_tokens == message["usage"]["input_tokens"] == chat.usage.prompt_tokens
    following = client.responses.create(model="m", input="hello", previous_response_id=response.id)
    assert following.usage.input_tokens > response.usage.total_tokens


def test_an_eval_at_an_endpoint_needs_no_model_and_says_which_path_it_took(client, tmp_path):
    endpoint = f'eval.envs.held_out.endpoint={{url="{client.base_url}", api_key_env="PACELINE_API_KEY"}}'
    with Run(tmp_path, "org/not-here", endpoint) as run:
        run.finish(command="eval", env=KEYED)
        (line,) = run.evals()
        assert (line["path"], line["endpoint"], line["errors"]) == ("endpoint", str(client.base_url), 0)
        for group in run.groups():
            assert group["path"] == "endpoint" and turns_of(group)[0]["outside"]["completion_tokens"] > 0
        assert not any(b"sk-test" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
