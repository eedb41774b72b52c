import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.security.KeyPairGenerator;
import java.util.ArrayList;
import java.util.Base64;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import org.apache.avro.reflect.AvroDefault;
import org.apache.pulsar.client.api.BatcherBuilder;
import org.apache.pulsar.client.api.CompressionType;
import org.apache.pulsar.client.api.Consumer;
import org.apache.pulsar.client.api.HashingScheme;
import org.apache.pulsar.client.api.Message;
import org.apache.pulsar.client.api.MessageId;
import org.apache.pulsar.client.api.Producer;
import org.apache.pulsar.client.api.ProducerBuilder;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.Reader;
import org.apache.pulsar.client.api.Schema;
import org.apache.pulsar.client.api.TypedMessageBuilder;
import org.apache.pulsar.client.api.schema.GenericRecord;
import org.apache.pulsar.common.schema.KeyValue;
import org.apache.pulsar.common.schema.KeyValueEncodingType;

/**
 * Drives the official client against the broker in the first argument. Each input line is an
 * order, with tabs between its words:
 *
 * <ul>
 *   <li>{@code producer TOPIC OPTION=VALUE...} flushes and replaces the producer.
 *   <li>{@code send OPTION=VALUE...} sends a message, whose value is null unless it is given.
 *   <li>{@code read TOPIC SUBSCRIPTION} prints the next message's key and value.
 *   <li>{@code print TOPIC SCHEMA [skip=N] COUNT} prints a topic's first messages in more detail.
 * </ul>
 *
 * <p>With a schema, values are given and printed as JSON. A KeyValue is a key, a space and a value.
 */
public final class JavaClient {
    /** A first schema. */
    public interface V1 {
        final class Order {
            public long cents;
            public String id;
        }
    }

    /** The next, with a field before the others. */
    public interface V2 {
        final class Order {
            @AvroDefault("0")
            public long bonus;
            public long cents;
            public String id;
        }
    }

    private static final ObjectMapper JSON = new ObjectMapper();

    private final PulsarClient client;
    private final List<CompletableFuture<?>> receipts = new ArrayList<>();
    private Producer<Object> producer;
    private String schemaName;

    private JavaClient(PulsarClient client) {
        this.client = client;
    }

    public static void main(String[] arguments) throws Exception {
        try (PulsarClient client = PulsarClient.builder().serviceUrl(arguments[0]).build()) {
            JavaClient driver = new JavaClient(client);
            BufferedReader input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
            for (String line = input.readLine(); line != null; line = input.readLine()) {
                String[] words = line.split("\t");
                switch (words[0]) {
                    case "producer" -> driver.open(words[1], options(words));
                    case "send" -> driver.send(options(words));
                    case "read" -> driver.read(words[1], words[2]);
                    case "print" -> driver.print(words, options(words));
                    default -> throw new IllegalArgumentException(words[0]);
                }
            }
            driver.flush();
        }
    }

    private static Map<String, String> options(String[] words) {
        Map<String, String> options = new HashMap<>();
        for (String word : words) {
            String[] parts = word.split("=", 2);
            if (parts.length == 2) {
                options.put(parts[0], parts[1]);
            }
        }
        return options;
    }

    @SuppressWarnings("unchecked")
    private static Schema<Object> schema(String name) {
        Schema<?> schema = switch (name) {
            case "v1" -> Schema.AVRO(V1.Order.class);
            case "v2" -> Schema.AVRO(V2.Order.class);
            case "json" -> Schema.JSON(V1.Order.class);
            case "inline" -> Schema.KeyValue(Schema.STRING, schema("v2"), KeyValueEncodingType.INLINE);
            case "separated" -> Schema.KeyValue(Schema.INT64, schema("v2"), KeyValueEncodingType.SEPARATED);
            case "auto" -> Schema.AUTO_CONSUME();
            default -> Schema.BYTES;
        };
        return (Schema<Object>) schema;
    }

    private static Object parse(String schemaName, String text) throws Exception {
        String[] pair = text.split(" ", 2);
        return switch (schemaName) {
            case "v1" -> JSON.readValue(text, V1.Order.class);
            case "v2" -> JSON.readValue(text, V2.Order.class);
            case "inline" -> new KeyValue<>(pair[0], parse("v2", pair[1]));
            case "separated" -> new KeyValue<>(Long.valueOf(pair[0]), pair.length > 1 ? parse("v2", pair[1]) : null);
            default -> text.getBytes(UTF_8);
        };
    }

    private void open(String topic, Map<String, String> options) throws Exception {
        flush();
        schemaName = options.getOrDefault("schema", "bytes");
        // With no timer, only the count and the flush end a batch, so a test knows its batches.
        ProducerBuilder<Object> builder = client.newProducer(schema(schemaName))
                .topic(topic)
                .enableBatching(options.containsKey("batch"))
                .batchingMaxMessages(Integer.parseInt(options.getOrDefault("batch", "1")))
                .batchingMaxPublishDelay(1, TimeUnit.HOURS)
                .batcherBuilder(options.containsKey("byKey") ? BatcherBuilder.KEY_BASED : BatcherBuilder.DEFAULT)
                .hashingScheme(HashingScheme.valueOf(options.getOrDefault("hash", "JavaStringHash")))
                .compressionType(CompressionType.valueOf(options.getOrDefault("compression", "NONE")))
                .enableChunking(options.containsKey("chunk"));
        if (options.containsKey("chunk")) {
            builder.chunkMaxMessageSize(Integer.parseInt(options.get("chunk")));
        }
        if (options.containsKey("encrypt")) {
            builder.addEncryptionKey(options.get("encrypt")).defaultCryptoKeyReader(publicKey());
        }
        producer = builder.create();
    }

    private static String publicKey() throws Exception {
        byte[] key = KeyPairGenerator.getInstance("RSA").generateKeyPair().getPublic().getEncoded();
        String pem = "-----BEGIN PUBLIC KEY-----\n" + Base64.getMimeEncoder().encodeToString(key)
                + "\n-----END PUBLIC KEY-----\n";
        return "data:application/x-pem-file;base64," + Base64.getEncoder().encodeToString(pem.getBytes(UTF_8));
    }

    private void send(Map<String, String> options) throws Exception {
        TypedMessageBuilder<Object> message = producer.newMessage();
        String value = options.remove("value");
        message.value(value == null ? null : parse(schemaName, value));
        options.forEach((name, text) -> {
            switch (name) {
                case "key" -> message.key(text);
                case "keyBytes" -> message.keyBytes(text.getBytes(UTF_8));
                case "orderingKey" -> message.orderingKey(text.getBytes(UTF_8));
                case "eventTime" -> message.eventTime(Long.parseLong(text));
                default -> message.property(name, text);
            }
        });
        receipts.add(message.sendAsync());
    }

    private void flush() throws Exception {
        if (producer != null) {
            producer.flush();
            receipts.forEach(CompletableFuture::join);
        }
    }

    private void print(String[] words, Map<String, String> options) throws Exception {
        try (Reader<Object> reader =
                client.newReader(schema(words[2])).topic(words[1]).startMessageId(MessageId.earliest).create()) {
            int first = -Integer.parseInt(options.getOrDefault("skip", "0"));
            for (int number = first; number < Integer.parseInt(words[words.length - 1]); number++) {
                Message<Object> message = reader.readNext(60, TimeUnit.SECONDS);
                if (number >= 0) {
                    System.out.println("read\t" + message.getKey() + "\t" + describe(message));
                }
            }
        }
    }

    private static String describe(Message<Object> message) throws Exception {
        Object value = message.getValue();
        if (value instanceof byte[] bytes) {
            return String.join(" ", new String(bytes, UTF_8), message.getProperties().toString(),
                    String.valueOf(message.getEventTime()), new String(message.getOrderingKey(), UTF_8));
        }
        if (value instanceof GenericRecord record) {
            Map<String, Object> fields = new LinkedHashMap<>();
            record.getFields().forEach(field -> fields.put(field.getName(), record.getField(field)));
            value = fields;
        }
        return ByteBuffer.wrap(message.getSchemaVersion()).getLong() + " " + JSON.writeValueAsString(value);
    }

    private void read(String topic, String subscription) throws Exception {
        try (Consumer<byte[]> consumer = client.newConsumer().topic(topic).subscriptionName(subscription).subscribe()) {
            Message<byte[]> message = consumer.receive(60, TimeUnit.SECONDS);
            System.out.println("read\t" + message.getKey() + "\t" + new String(message.getValue(), UTF_8));
        }
    }
}
