"""The words that fill the openers. All are model-written."""

import random
from typing import Any

NAMES = (
    "Maria Tom Aisha Ben Chloe Diego Emma Farid Grace Hiro Ivy Jack Kim Leo Nora Omar Priya Sam Tina Victor Adam Bella "
    "Carlos Dana Elliot Fiona Gordon Hannah Isaac Jasmine Kevin Lucia Martin Naomi Oscar Paula Quentin Rosa Steve "
    "Tanya Umar Vera Walter Ximena Yusuf Zoe Bridget Colin Denise Edgar Felicity Gustavo Heather Irving Joanna "
    "Lorenzo Mike"
).split()
THINGS = (
    "apples books pencils marbles cookies tickets stickers chairs bottles oranges cards shirts plants boxes coins "
    "stamps toys muffins balloons notebooks candles bricks sandwiches goats lemons helmets postcards seashells pizzas "
    "crayons bracelets tomatoes puppies towels batteries magazines tulips donuts backpacks carrots paintings socks "
    "lamps peaches kites envelopes cows pancakes bicycles trees dresses videos pumpkins spoons laptops"
).split()
PLACES = (
    "bakery school farm library shop factory garden restaurant theater company club market zoo hotel museum warehouse "
    "cafe stadium hospital bookstore village gym classroom orchard team charity"
).split()
CHORES = "reading running painting studying cleaning swimming driving baking sewing walking practicing typing".split()
DATA = [
    *("a list", "a string", "two lists", "a tuple", "a dictionary", "an array", "a number", "two numbers", "a matrix"),
    *("a list of tuples", "a sentence", "a given string", "a given list", "a nested list", "an integer", "a set"),
    *("a sorted array", "a list of words", "a binary tree", "two strings", "a range of numbers", "a list of integers"),
]
VERBS = (
    "find count check remove sort calculate convert reverse merge extract compute split replace get return filter "
    "rotate group multiply flatten match swap"
).split()
PARTS = [
    *("sum", "product", "largest element", "smallest value", "duplicates", "even numbers", "odd digits", "vowels"),
    *("average", "median", "prime factors", "first repeated character", "longest word", "negative numbers", "index"),
    *("frequency of each item", "common elements", "set bits", "divisors", "uppercase letters", "pairs", "last digit"),
]
SHAPES = "circle triangle cube cylinder sphere cone rectangle square trapezoid hexagon prism".split()
ROLES = (
    "teacher detective doctor chef pirate scientist journalist coach historian lawyer robot astronaut translator poet "
    "manager farmer programmer"
).split()
FORMS = ["poem", "letter", "speech", "product review", "dialogue", "headline", "summary", "paragraph", "lesson plan"]
TOPICS = [
    *("travel", "climate change", "music", "ancient history", "cooking", "space", "friendship", "machine learning"),
    *("exercise", "the economy", "education", "the ocean", "a job interview", "social media", "art", "medicine"),
    *("electricity", "a small business", "philosophy", "evolution", "films", "democracy", "chemistry", "sleep"),
    *("a city at night", "teamwork", "saving money", "the internet", "poetry", "statistics", "gardening", "sports"),
    *("vaccines", "volcanoes", "inflation", "architecture", "privacy", "remote work", "genetics", "mythology", "chess"),
    *("renewable energy", "psychology", "marketing", "gravity", "world trade", "ethics", "nutrition", "photography"),
    *("the human brain", "public transport", "a family holiday", "the legal system", "databases", "rainforests"),
]

REGIONS = (
    "France Brazil Japan Kenya Canada India Australia Mexico Egypt Norway Turkey Scotland Texas California London "
    "Chicago Paris Berlin Sydney Moscow Ireland Spain Italy China Nigeria Florida Boston Wales Peru Iran Poland Ohio "
    "Toronto Madrid Vietnam Greece Israel Alaska Manchester Argentina"
).split()
GROUPS = (
    "police council government court army university hospital club company union church airline bank police team "
    "parliament ministry navy museum charity"
).split()
WORKS = "film song novel album play opera painting series musical poem game documentary".split()
SPORTS = "football tennis cricket basketball baseball golf rugby boxing hockey cycling".split()
LANGUAGES = "C++ Java JavaScript Python Python SQL Rust Go Bash HTML".split()
MONTHS = "January February March April May June July August September October November December".split()
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
SYLLABLES = (
    "al bar bel car dan der el fen gar hal is kin lan ley mar mon nor ol pen ric ros sel ston tan ver wood".split()
)
FOREIGN = {  # the first words of a sentence
    "German": "Die Regierung hat|Am Montag wurde der|Nach Angaben der Polizei|Wir haben in diesem Jahr|Es ist nicht|"
    "Der Preis für|In der Stadt gibt es|Sie sagte, dass|Viele Menschen sind|Das Unternehmen will|Ich habe gestern|"
    "Auch die Kinder|Für die Zukunft|Bei einem Unfall|Wenn man die|Seit zwei Jahren",
    "French": "Le gouvernement a|Il y a deux ans,|Nous avons besoin de|Selon la police,|Je ne pense pas que|"
    "Les enfants sont|Dans cette ville,|Elle a dit que",
    "Spanish": "El gobierno ha|Hace dos años,|Según la policía,|No creo que|Los niños están|En esta ciudad|"
    "La empresa quiere|Mañana vamos a",
    "Italian": "Il governo ha|Due anni fa,|Non credo che|In questa città|I bambini sono",
    "Portuguese": "O governo vai|Há dois anos,|Eu não acho que|Nesta cidade,|As crianças estão",
    "Dutch": "De regering heeft|Ik denk niet dat|In deze stad|De kinderen zijn",
}


def coined(rng: random.Random) -> str:
    """Returns a made-up proper noun, which a drafter can only get right by copying it."""
    return "".join(rng.sample(SYLLABLES, rng.choice([2, 2, 3]))).title()


def draw_words(rng: random.Random) -> dict[str, Any]:
    """Returns a value for each field of an opener."""
    lists = {"things": THINGS, "place": PLACES, "data": DATA, "verb": VERBS, "topic": TOPICS, "chore": CHORES}
    lists |= {"part": PARTS, "shape": SHAPES, "role": ROLES, "role2": ROLES, "form": FORMS, "region": REGIONS}
    lists |= {"group": GROUPS, "work": WORKS, "sport": SPORTS, "code": LANGUAGES, "month": MONTHS, "day": DAYS}
    words: dict[str, Any] = {key: rng.choice(choices) for key, choices in lists.items()}
    words["name"], words["other"] = rng.sample(NAMES, 2)
    words["language"], words["foreign"] = rng.choice(
        [(language, start) for language, starts in FOREIGN.items() for start in starts.split("|")]
    )
    numbers = {"n": rng.randint(2, 60), "m": rng.randint(2, 15), "big": 10 * rng.randint(4, 60)}
    return words | numbers | {"year": rng.randint(1850, 2020), "surname": coined(rng), "town": coined(rng)}
