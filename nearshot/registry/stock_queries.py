"""Generic text queries for calibrating indexes, and for regularizing and validating training."""

_WORDS = """
    baby beach bicycle birthday bridge castle cat concert desert fireworks flowers fog forest
    graffiti horse kitchen lighthouse map museum night piano pizza rainbow receipt screenshot selfie
    snow sunset train waterfall wedding whiteboard blue blurry happy empty
"""

_PHRASES = """
    a red car; autumn leaves; black and white portrait; boats in a harbour; bowl of ramen;
    christmas tree; city skyline at night; close-up of an insect; coffee and cake; cows in a field;
    family dinner; football match; fresh fruit; graduation ceremony; group photo; handwritten note;
    hiking boots; hotel room; messy desk; milky way; mountain lake; old church; passport page;
    people dancing; sleeping puppy; stained glass; street market; swimming pool; tent by a river;
    view from an aeroplane; wine bottle label; yellow raincoat; a bar chart; a child's drawing;
    a broken window; shelves full of books; bird on a branch; road sign; cartoon; x-ray
"""

_SENTENCES = """
    two children build a sandcastle near the water;
    an old man reads a newspaper on a park bench;
    a woman in a green dress walks down a narrow street;
    a crowd waits on a railway platform in the rain;
    someone blows out the candles on a chocolate cake;
    a black dog shakes itself dry after a swim;
    friends sit around a fire and one plays the guitar;
    a skier falls over in deep powder;
    a cook chops vegetables on a wooden board;
    a toddler takes her first steps across the living room;
    storm clouds gather over a wheat field;
    a cyclist rides past a wall covered in posters;
    the label on the back of a router;
    a man holding up a large fish and smiling;
    rows of cartons in a shop refrigerator;
    a parking ticket lying on a dashboard;
    sunlight falls through the blinds onto an unmade bed;
    three girls jump off a pier at the same time;
    a slide from a talk, photographed from the back of the room;
    workers in orange vests repair a road;
    a deer stands at the edge of the woods at dawn;
    the photo where everybody has their eyes closed;
    a tall glass building seen from below;
    a boy in a dinosaur costume;
    a plate of seafood on a table by the sea;
    a climber hangs from a rope under an overhang;
    a drone shot of a winding coastal road;
    a grandmother and her grandson look at an album
"""

_OTHER_LANGUAGES = """
    桜; 花火大会; 海辺を走る犬; 雪の中の神社; 长城; 一家人在吃火锅; 熊猫; 한강의 야경; 김치;
    Fachwerkhaus; Kinder auf dem Spielplatz; Weihnachtsmarkt; un marché en plein air;
    champ de lavande; una playa con palmeras; abuela cocinando; gato na janela; vicolo di notte;
    зимний лес; рыбалка на озере; مسجد عند الغروب; शादी की बारात; ตลาดน้ำ; fietsen langs de gracht
"""

_DISTILLATION_LIST = (
    "animal, people, child, face, food, drink, plant, vehicle, building, room, furniture, "
    "clothes, tool, toy, machine, sign, text, package, bottle, shop, street, water, sky, grass, "
    "rock, night, sport, music, art, red, green, blue, yellow, white, black, round, small, old, "
    "pattern, object, a photo, a close-up, a group of people, a man walking down the road, a "
    "woman holding a cup, an animal in the wild, something on a table, a view from a window"
)
_REGRESSION_LIST = (
    "dog, cat, bird, horse, baby, wedding, birthday, party, selfie, beach, mountain, forest, "
    "lake, snow, sunset, flower, garden, city, bridge, church, car, bicycle, boat, train, "
    "kitchen, cake, pizza, coffee, book, receipt, screenshot, map, football, concert, swimming, "
    "christmas, a dog running on the grass, two children playing, a family at dinner, a man "
    "riding a bike, a woman in a red dress, friends on a hike, a boy jumping into a pool, a crowd "
    "in a square, an old house with a blue door, a girl on a swing, a tent by the river, a cat "
    "asleep on a sofa"
)


def _split_queries(queries: str, separator: str) -> list[str]:
    return [query.strip() for query in queries.split(separator)]


CALIBRATION_QUERIES = (
    *_WORDS.split(),
    *_split_queries(_PHRASES, ";"),
    *_split_queries(_SENTENCES, ";"),
    *_split_queries(_OTHER_LANGUAGES, ";"),
)
"""The queries on which a compressed index measures its own recall.

They vary as real queries do: words, phrases, sentences and several languages. Most match nothing
in a given library, which is the hard case, because the top scores are then close together. The
benchmarks use different queries.
"""

DISTILLATION_QUERIES = _split_queries(_DISTILLATION_LIST, ",")
"""Fine-tuning preserves the embeddings of these queries, and a head's text gate rejects them."""

REGRESSION_QUERIES = _split_queries(_REGRESSION_LIST, ",")
"""Held out from training. Validation checks that a new model preserves their results."""
