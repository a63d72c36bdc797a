<?php
// Prints seeded values, one a line: the hex of what serialize() writes, the hex of the same value with its strings in
// Windows-1252 (or nothing, if it has other characters), and the JSON of what unserialize() reads back.

class Base {
    public $open;
    protected $guarded;
    private $hidden;

    function __construct() {
        [$this->open, $this->guarded, $this->hidden] = [value(3), value(3), value(3)];
    }

    function properties(): array {
        return get_object_vars($this);
    }
}

final class Item extends Base implements JsonSerializable {
    function jsonSerialize(): object {
        return (object) $this->properties();
    }
}

function pick(array $choices) {
    return $choices[mt_rand(0, count($choices) - 1)];
}

function text(): string {
    global $letters;
    $pieces = ['a', 'key', ' ', '"', '";', '}', 's:1:"', '\\', '/', "\n", "\t", "\x08", "\x1f", "\x7f", '0', '7', '-', ...$letters];
    return implode(array_map(fn () => pick($pieces), array_fill(0, mt_rand(0, 5), 0)));
}

function number(): float {
    $number = match (mt_rand(0, 4)) {
        0 => unpack('d', pack('nnnn', mt_rand(), mt_rand(), mt_rand(), mt_rand()))[1],
        1 => mt_rand(-99999, 99999) / 100,
        2 => mt_rand() / mt_rand(1, 1000) * 10 ** mt_rand(-16, 12),
        3 => mt_rand(-20, 20) * 10.0 ** mt_rand(-8, 22),
        4 => pick([0.0, -0.0, 0.1 + 0.2, PHP_FLOAT_MAX, PHP_FLOAT_MIN, 5e-324, 2.0 ** 53, 2.0 ** 63]),
    };
    return is_finite($number) ? $number : 1.5;
}

function members(int $depth, callable $key): array {
    $members = [];
    for ($count = mt_rand(0, mt_rand(0, 30) ? 4 : 24), $place = 0; $place < $count; $place++) {
        $name = $key($place);
        if ($members && !array_key_exists($name, $members) && !mt_rand(0, 5)) {
            $members[$name] = &$members[pick(array_keys($members))];
        } else {
            $members[$name] = value($depth + 1);
        }
    }
    return $members;
}

function value(int $depth) {
    global $objects;
    return match (mt_rand($depth ? 0 : 4, $depth < 3 ? 11 : 5)) {
        0 => pick([null, true, false]),
        1 => pick([mt_rand(-99, 99), mt_rand(), PHP_INT_MAX, PHP_INT_MIN]),
        2 => text(),
        3 => $objects ? pick($objects) : null,
        4 => number(),
        5 => text(),
        6 => members($depth, fn ($place) => $place),
        7 => members($depth, fn ($place) => mt_rand(0, 3) ? $place : pick([mt_rand(-2, 6), text()])),
        8, 9 => members($depth, fn () => text()),
        10 => $objects[] = (object) members($depth, fn () => pick(['p' . text(), (string) mt_rand(0, 2)])),
        11 => $objects[] = new Item(),
    };
}

function generate(int $seed, array $with): string {
    global $letters, $objects;
    mt_srand($seed);
    [$letters, $objects] = [$with, []];
    return serialize(value(0));
}

$flags = JSON_UNESCAPED_SLASHES | JSON_UNESCAPED_UNICODE | JSON_UNESCAPED_LINE_TERMINATORS | JSON_THROW_ON_ERROR;
for ($seed = 0; $seed < $argv[1]; $seed++) {
    $utf8 = generate($seed, $seed % 2 ? ['ë.', 'ße', '€'] : ['Ж', '😀', "\u{2028}", "x\0"]);
    $latin1 = $seed % 2 ? generate($seed, ["\xeb.", "\xdfe", "\x80"]) : '';
    echo bin2hex($utf8), ' ', bin2hex($latin1), ' ', json_encode(unserialize($utf8), $flags), "\n";
}
