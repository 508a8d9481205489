"""Short texts about orders, made from templates, each with the record that is to be extracted from it.

Every list is dealt among the three splits, so a split shares no wording, name, product or city with another.
"""

import random
from collections.abc import Iterator

INSTRUCTION = "Extract the order as JSON."
SPLITS = ["train", "history", "unseen"]
WORDINGS = """\
{customer} from {city} ordered {quantity} {product} on {day}.
Please send {quantity} {product} to {customer} in {city} by {day}.
On {day} we shipped {quantity} {product} to {city}, for {customer}.
Hi, this is {customer}. I need {quantity} {product} in {city} on {day}, thanks!
A call from {city}: {customer} wants {quantity} {product} for {day}.
{customer} has paid for {quantity} {product}. They go to {city} on {day}.
Reminder for {day}: pack {quantity} {product} for {customer}, who lives in {city}.
Could {quantity} {product} reach {city} by {day}? They are for {customer}.
Our {city} shop sold {quantity} {product} to {customer} last {day}.
The {quantity} {product} that {customer} bought should be in {city} on {day}.
Good news, {customer}: your {quantity} {product} will arrive in {city} this {day}.
We still owe {customer} in {city} the {quantity} {product} from {day}.
Note from the driver, {day}: left {quantity} {product} with {customer} near {city}.
Urgent! {customer} is in {city} until {day} and asks for {quantity} {product}.
{day}'s last order came from {customer} of {city}, and it was for {quantity} {product}.""".splitlines()
FIRST_NAMES = """Alice Bruno Chen Dara Elena Farid Greta Hugo Ines Jonas Kavya Liam Mei Nadia Omar Priya Quentin
Rosa Sven Tomas Uma Victor Wanda Xavier Yuki Zoe Amir Bella Carlos Diana Emil Fiona George Hana Ivan Julia"""
LAST_NAMES = """Adams Berg Costa Dubois Evans Fischer Garcia Haddad Ito Jensen Kowalski Lopez Moreau Novak Okafor
Patel Quinn Rossi Silva Tanaka Ueda Vargas Walsh Young Zhang Baker Clarke Diaz Ferrari Green Hansen Kim Larsen
Miller Nguyen Ortiz"""
CITIES = """Amsterdam Boston Cairo Dublin Edinburgh Florence Geneva Helsinki Istanbul Jakarta Krakow Lisbon Madrid
Nairobi Oslo Prague Quito Riga Seattle Toronto Utrecht Vienna Warsaw York Zurich Athens Bergen Chicago Denver
Lima"""
KINDS = "red blue green wooden steel small large cotton glass vintage folding plastic black leather ceramic"
THINGS = """chairs lamps mugs tables shirts bottles boxes helmets candles baskets blankets mirrors plates buckets
ladders jackets vases clocks benches pillows notebooks kettles shelves umbrellas"""
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"


def examples(split: str, count: int) -> Iterator[tuple[str, dict[str, object]]]:
    rng, own = random.Random(split), slice(SPLITS.index(split), None, len(SPLITS))

    def pick(words: str) -> str:
        return rng.choice(words.split()[own])

    for _ in range(count):
        record: dict[str, object] = {
            "customer": f"{pick(FIRST_NAMES)} {pick(LAST_NAMES)}",
            "city": pick(CITIES),
            "product": f"{pick(KINDS)} {pick(THINGS)}",
            "quantity": rng.randrange(2, 100),
            "day": rng.choice(DAYS.split()),
        }
        yield rng.choice(WORDINGS[own]).format(**record), record
