"""The schemas of an attached `Llama`'s chat: `response_format`, and the parameters of tools.

llama-cpp-python would turn them into GBNF, and drop what its converter cannot express.
"""

from typing import Any

from llama_cpp.llama_grammar import LlamaGrammar

from logitkit.constraints import Constraint
from logitkit.decoding.reply.tools import arguments_schema, forced_tools
from logitkit.engine import Tokenizer, Tool, check_tools
from logitkit.integrations.response_format import schema_of


class SchemaGrammar(LlamaGrammar):
    """Carries a constraint through the `grammar` argument."""

    def __init__(self, constraint: Constraint) -> None:
        self._start = self.latest = constraint

    def start(self) -> Constraint:
        self.latest = self._start.copy()
        return self.latest

    @property
    def _grammar(self) -> str:  # type: ignore[override]
        raise RuntimeError("the Llama was detached before this chat's stream began")


class Schemas:
    """Making one checks the schemas, and takes `response_format` out of `given`."""

    def __init__(self, tokenizer: Tokenizer, given: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._tools = check_tools(given["tools"] or given["functions"] or ())
        choice = given["function_call"] or given["tool_choice"]
        forced = forced_tools(self._tools, choice)
        if len(forced) > 1:
            raise ValueError('llama-cpp-python ignores tool_choice="required": name one tool')
        self.forced = self._for_tool(forced[0]) if forced else None
        if forced:
            named = {"type": "function", "function": {"name": forced[0]["function"]["name"]}}
            given.update(tool_choice=named, function_call=None)
        if (schema := schema_of(given["response_format"])) is not None:
            if given["grammar"] is not None:
                raise ValueError("give a grammar or a response_format, not both")
            given["grammar"] = SchemaGrammar(Constraint(tokenizer, json_schema=schema))
            given["response_format"] = None
        if forced and given["grammar"] is not None:
            raise ValueError("a forced tool call takes no grammar and no response_format")

    def in_place_of(self, grammar: Any, prompt: object) -> Any:
        """Our grammar for one that a handler made for a tool's arguments, and else that one."""
        if self.forced:
            return self.forced
        for tool in self._tools:  # The chatml-function-calling handler names it in the prompt.
            heading = f"functions.{tool['function']['name']}:"
            if isinstance(prompt, str) and prompt.rstrip().endswith(heading):
                return self._for_tool(tool)
        return grammar

    def _for_tool(self, tool: Tool) -> SchemaGrammar:
        return SchemaGrammar(Constraint(self._tokenizer, json_schema=arguments_schema(tool)))
