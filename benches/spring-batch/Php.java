import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonGenerator;
import java.io.IOException;
import java.io.StringWriter;
import java.nio.charset.StandardCharsets;

/**
 * Streams a serialized PHP value into Jackson, with no tree in between.
 *
 * <p>It does the least that the workload needs: no objects, references or repeated keys, and an array whose first key
 * is 0 is taken for a list.
 */
final class Php {
    private static final JsonFactory JSON = new JsonFactory();

    private final byte[] input;
    private final JsonGenerator json;
    private int at;

    private Php(byte[] input, JsonGenerator json) {
        this.input = input;
        this.json = json;
    }

    static String toJson(byte[] input) throws IOException {
        var text = new StringWriter(input.length);
        try (var json = JSON.createGenerator(text)) {
            new Php(input, json).value();
        }
        return text.toString();
    }

    private void value() throws IOException {
        switch (tag()) {
            case 'N' -> json.writeNull();
            case 'b' -> json.writeBoolean(number() == 1);
            case 'i' -> json.writeNumber(number());
            case 'd' -> json.writeNumber(numeral());
            case 's' -> json.writeString(string());
            case 'a' -> array();
            default -> throw new IOException("no PHP value at byte " + at);
        }
    }

    private void array() throws IOException {
        long count = number();
        at++;
        if (count == 0 || input[at] == 'i' && input[at + 2] == '0') {
            json.writeStartArray();
            for (; count > 0; count--) {
                tag();
                number();
                value();
            }
            json.writeEndArray();
        } else {
            json.writeStartObject();
            for (; count > 0; count--) {
                json.writeFieldName(tag() == 's' ? string() : numeral());
                value();
            }
            json.writeEndObject();
        }
        at++;
    }

    private byte tag() {
        at += 2;
        return input[at - 2];
    }

    private long number() {
        int sign = input[at] == '-' ? -1 : 1;
        long number = 0;
        for (at += sign < 0 ? 1 : 0; input[at] <= '9'; at++) {
            number = number * 10 + input[at] - '0';
        }
        at++;
        return sign * number;
    }

    private String numeral() {
        int start = at;
        while (input[at++] != ';') {}
        return new String(input, start, at - 1 - start, StandardCharsets.ISO_8859_1);
    }

    private String string() {
        int length = (int) number();
        at += length + 3;
        return new String(input, at - length - 2, length, StandardCharsets.UTF_8);
    }
}
