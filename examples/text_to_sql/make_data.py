"""This script generates a shop's database, an earlier agent's chat logs, and questions with their gold SQL.

It stands in for the files that you already have. All of them come from templates, and no query is in two files.
"""

import difflib
import itertools
import json
import random
import sqlite3
from collections import Counter
from contextlib import closing
from typing import Any, NamedTuple

from database import FILE, Database, select
from reward import correct

SIZES = {"logs": 200, "train": 240, "test": 100}
MISTAKES = 0.5  # The logged agent makes a measure's mistake this often, if the measure has one.
SYSTEM = "Tables: customers(customer, city), orders(customer, item, price, refund, month). Revenue is net of refunds."
PARAMETERS = {"type": "object", "properties": {"sql": {"type": "string"}}, "required": ["sql"]}
TOOLS = [{"type": "function", "function": {"name": "query", "description": "Run a query.", "parameters": PARAMETERS}}]
VALUES = {
    "item": ["lamp", "desk", "chair", "kettle", "phone", "coat", "bike", "clock", "rug", "fan"],
    "city": ["Paris", "Rome", "Berlin", "London", "Boston", "Tokyo", "Madrid", "Dublin"],
    "month": ["January", "February", "March", "April", "May", "June", "July", "August", "September", "October"],
}
PHRASES = {"item": "for {}s", "city": "from {}", "month": "in {}"}

Record = dict[str, Any]


class Measure(NamedTuple):
    wordings: list[str]
    plan: str
    reply: str
    column: str
    mistaken_column: str | None = None


MEASURES = [
    Measure(
        ["How many orders came {}?", "Count the orders {}.", "What is the number of orders {}?"],
        "count the rows",
        "There were {} orders.",
        "count(*)",
    ),
    Measure(
        ["What was the highest price {}?", "How much was the dearest order {}?", "Find the top price {}."],
        "take the highest price",
        "The top price was {}.",
        "max(price)",
    ),
    Measure(
        ["What was our revenue {}?", "How much did we earn {}?", "Sum up the sales {}."],
        "add up the revenue",
        "The revenue was {}.",
        "sum(price - refund)",
        "sum(price)",
    ),
    Measure(
        ["How many customers ordered {}?", "Count the buyers {}.", "How many people placed orders {}?"],
        "count the customers",
        "There were {} customers.",
        "count(DISTINCT customer)",
        "count(customer)",
    ),
]


class Question(NamedTuple):
    text: str
    measure: Measure
    filters: dict[str, str]

    def sql(self, mistaken: bool = False) -> str:
        selected = (mistaken and self.measure.mistaken_column) or self.measure.column
        tables = "orders NATURAL JOIN customers" if "city" in self.filters else "orders"
        conditions = " AND ".join(f"{column}='{value}'" for column, value in self.filters.items())
        return f"SELECT {selected} FROM {tables} WHERE {conditions}"

    def row(self) -> Record:
        """Return the question as a row of a TRL data set."""
        return {"prompt": [{"role": "user", "content": self.text}], "sql": self.sql()}

    def log(self, mistaken: bool) -> Record:
        """Return the conversation as OpenAI's API logs it."""
        thought = f"I need {' and '.join(self.filters.values())}, and then I {self.measure.plan}."
        call = {"name": "query", "arguments": json.dumps({"sql": self.sql(mistaken)})}
        ((value,),) = select(self.sql(mistaken))
        messages = [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": self.text},
            {
                "role": "assistant",
                "content": None,
                "reasoning_content": thought,
                "tool_calls": [{"id": "call_0", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": "call_0", "content": str(value)},
            {"role": "assistant", "content": self.measure.reply.format(value)},
        ]
        return {"messages": messages, "tools": TOOLS}


def write_database(rng: random.Random) -> None:
    customers = [(customer, rng.choice(VALUES["city"])) for customer in range(100)]
    orders = []
    for _ in range(3000):
        price = rng.randint(10, 400)
        refund = price if rng.random() < 0.2 else 0
        orders.append((rng.randrange(100), rng.choice(VALUES["item"]), price, refund, rng.choice(VALUES["month"])))
    FILE.parent.mkdir(exist_ok=True)
    FILE.unlink(missing_ok=True)
    with closing(sqlite3.connect(FILE)) as connection, connection:
        connection.execute("CREATE TABLE customers(customer INTEGER PRIMARY KEY, city TEXT)")
        connection.execute("CREATE TABLE orders(customer INT, item TEXT, price INT, refund INT, month TEXT)")
        connection.executemany("INSERT INTO customers VALUES (?, ?)", customers)
        connection.executemany("INSERT INTO orders VALUES (?, ?, ?, ?, ?)", orders)


def make_questions(rng: random.Random) -> dict[str, list[Question]]:
    """Each question asks for one measure under two filters. The files share their wordings, but no such triple."""
    questions = []
    for measure, columns in itertools.product(MEASURES, itertools.combinations(VALUES, 2)):
        for values in itertools.product(*(VALUES[column] for column in columns)):
            filters = dict(zip(columns, values, strict=True))
            phrase = " ".join(PHRASES[column].format(value) for column, value in filters.items())
            questions.append(Question(rng.choice(measure.wordings).format(phrase), measure, filters))
    drawn = iter(rng.sample(questions, sum(SIZES.values())))
    return {name: list(itertools.islice(drawn, size)) for name, size in SIZES.items()}


def score(queries: list[str], questions: list[Question]) -> float:
    """Return the mean reward of an agent that runs these queries and states their results."""
    rewards = []
    for sql, question in zip(queries, questions, strict=True):
        database = Database()
        reply = {"role": "assistant", "content": database.query(sql)}
        rewards += correct([[reply]], [database], [question.sql()])
    return sum(rewards) / len(rewards)


def main() -> None:
    rng = random.Random(0)
    write_database(rng)
    logged, train, test = make_questions(rng).values()
    logs = [question.log(rng.random() < MISTAKES) for question in logged]
    files = {"logs": logs, "train": [*map(Question.row, train)], "test": [*map(Question.row, test)]}
    for name, rows in files.items():
        FILE.with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    queries = [json.loads(log["messages"][2]["tool_calls"][0]["function"]["arguments"])["sql"] for log in logs]
    print(f"Wrote {FILE.parent.name}/. The logs are right in {score(queries, logged):.0%}. On the test questions:")
    ((commonest, _),) = Counter(select(row["sql"])[0][0] for row in files["train"]).most_common(1)
    print(f"  the commonest training answer scores {score([f'SELECT {commonest}'] * len(test), test):.0%}")
    by_text = dict(zip((question.text for question in logged), queries, strict=True))
    nearest = [by_text[difflib.get_close_matches(question.text, by_text, 1, 0)[0]] for question in test]
    print(f"  the query of the most similar logged question scores {score(nearest, test):.0%}")


if __name__ == "__main__":
    main()
