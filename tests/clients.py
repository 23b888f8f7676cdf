"""python tests/clients.py PORT: runs real clients against `task=serve target=smollm2`, and records their requests.

It needs openai, langchain-openai, pydantic-ai-slim[openai], openai-agents, lm_eval[api] and transformers, in any
environment. tests/spec/server/test_clients.py replays golden/clients.json without them.
"""

import http.client
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version
from pathlib import Path

from pydantic import BaseModel

ASK = "Which city is the capital of France, and is it on a river?"
MESSAGES = [{"role": "user", "content": ASK}]


class City(BaseModel):
    name: str
    on_a_river: bool


def weather(city: str) -> str:
    """Returns the weather in a city."""
    return "sunny"


def use_openai(url, model):
    import openai

    chat = openai.OpenAI(base_url=url, api_key="none").chat.completions
    assert chat.create(model=model, messages=MESSAGES).choices[0].message.content
    assert isinstance(chat.parse(model=model, messages=MESSAGES, response_format=City).choices[0].message.parsed, City)
    tools = [openai.pydantic_function_tool(City)]
    with chat.stream(model=model, messages=MESSAGES, tools=tools, tool_choice="required") as stream:
        assert isinstance(
            stream.get_final_completion().choices[0].message.tool_calls[0].function.parsed_arguments, City
        )


def use_langchain(url, model):
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(base_url=url, api_key="none", model=model)
    assert "".join(chunk.content for chunk in chat.stream(ASK)) == chat.invoke(ASK).content
    for method in ("json_schema", "function_calling"):
        assert isinstance(chat.with_structured_output(City, method=method).invoke(ASK), City)
    assert isinstance(chat.with_structured_output(method="json_mode").invoke(f"{ASK} Answer in JSON."), dict)
    assert chat.bind_tools([weather]).invoke(ASK).content


def use_pydantic_ai(url, model):
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    chat = OpenAIChatModel(model, provider=OpenAIProvider(base_url=url, api_key="none"))
    assert Agent(chat, tools=[weather]).run_sync(ASK).output
    for output in (City, NativeOutput(City)):
        assert isinstance(Agent(chat, output_type=output).run_sync(ASK).output, City)


def use_agents(url, model):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    chat = agents.OpenAIChatCompletionsModel(model, openai.AsyncOpenAI(base_url=url, api_key="none"))
    agent = agents.Agent("guide", model=chat, tools=[agents.function_tool(weather)])
    assert isinstance(agents.Runner.run_sync(agent.clone(output_type=City), ASK).final_output, City)
    calling = agent.clone(model_settings=agents.ModelSettings(tool_choice="weather"))
    assert "sunny" in [
        item.output for item in agents.Runner.run_sync(calling, ASK).new_items if hasattr(item, "output")
    ]


def use_lm_eval(url, model):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalChatCompletion, LocalCompletionsAPI

    def asked(kind, *arguments):
        return [Instance(kind, {}, given, 0) for given in arguments]

    source, start = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"
    plain = LocalCompletionsAPI(base_url=f"{url}/completions", model=model, tokenizer=source)
    right, wrong = plain.loglikelihood(asked("loglikelihood", (start, " Paris"), (start, " a spoon")))
    assert right[0] > wrong[0] and right[1] and not wrong[1]
    assert plain.loglikelihood_rolling(asked("loglikelihood_rolling", (start,)))[0] < 0
    assert "Paris" in plain.generate_until(asked("generate_until", (start, {"until": ["."]})))[0]
    chat = LocalChatCompletion(base_url=f"{url}/chat/completions", model=model)
    assert chat.generate_until(asked("generate_until", (chat.apply_chat_template(MESSAGES), {"until": ["."]})))[0]


CLIENTS = {
    "openai": use_openai,
    "langchain-openai": use_langchain,
    "pydantic-ai-slim": use_pydantic_ai,
    "openai-agents": use_agents,
    "lm_eval": use_lm_eval,
}


def forwarded(method, path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
    connection.request(method, path, body, {"Content-Type": "application/json"})
    return connection.getresponse()


class Recorder(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append([self.path, json.loads(body)])
        response = forwarded("POST", self.path, body)
        self.send_response(response.status)
        self.send_header("Content-Type", response.getheader("Content-Type"))
        self.end_headers()
        self.wfile.write(response.read())


if __name__ == "__main__":
    model, lines = json.load(forwarded("GET", "/v1/models"))["data"][0]["id"], []
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        for name, use in CLIENTS.items():
            proxy.requests = []
            use(f"http://127.0.0.1:{proxy.server_port}/v1", model)
            lines += [json.dumps([f"{name} {version(name)}", *request]) for request in proxy.requests]
    (Path(__file__).parent / "golden" / "clients.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
