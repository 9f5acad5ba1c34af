import openai
import pytest
import tokenizers


@pytest.fixture(scope="session")
def client(served_url):
    with openai.OpenAI(base_url=f"{served_url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def model(served_model):
    return str(served_model)


@pytest.fixture(scope="session")
def reference_tokenizer(served_model):
    return tokenizers.Tokenizer.from_file(str(served_model / "tokenizer.json"))
