import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.RecordChangeEvent;
import io.debezium.engine.format.ChangeEventFormat;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Properties;
import java.util.Set;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.errors.TopicExistsException;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.connect.json.JsonConverter;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.storage.SimpleHeaderConverter;

/**
 * Runs a Debezium connector into Kafka as a Connect worker would, without a worker's bookkeeping for each record.
 *
 * <p>One JVM runs one job after another, so that the later ones run on compiled code. Each line of input ends the
 * current job and, unless it is empty, names the properties file of the next. Each is answered with "accepted".
 *
 * <p>Properties under "producer.", "key.converter." and "value.converter." go to those parts. With "harness.records",
 * a job prints "drained SECONDS CPU_SECONDS" when the broker has that many, counted from the connector's first batch.
 */
public final class Harness implements DebeziumEngine.ChangeConsumer<RecordChangeEvent<SourceRecord>> {
    private static final long COMMIT_INTERVAL_NANOS = Duration.ofSeconds(10).toNanos();

    private final JsonConverter keys = new JsonConverter();
    private final JsonConverter values = new JsonConverter();
    private final SimpleHeaderConverter headers = new SimpleHeaderConverter();
    private final KafkaProducer<byte[], byte[]> producer;
    private final Admin admin;
    private final Set<String> topics;
    private final DebeziumEngine<?> engine;
    private final long expected;
    private final boolean transactional;
    private long sent;
    private long startNanos;
    private long startCpuNanos;
    private long committedNanos = System.nanoTime();

    public static void main(String[] arguments) throws Exception {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> fail(error));
        var input = new BufferedReader(new InputStreamReader(System.in));
        Harness job = null;
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            if (job != null) {
                job.close();
            }
            job = line.isEmpty() ? null : new Harness(Path.of(line));
            System.out.println("accepted");
        }
        Runtime.getRuntime().halt(0);
    }

    private Harness(Path file) throws Exception {
        var properties = new Properties();
        try (var reader = Files.newBufferedReader(file)) {
            properties.load(reader);
        }
        expected = Long.parseLong(properties.getProperty("harness.records", "0"));
        keys.configure(under("key.converter.", properties), true);
        values.configure(under("value.converter.", properties), false);
        var bytes = new ByteArraySerializer();
        producer = new KafkaProducer<>(under("producer.", properties), bytes, bytes);
        transactional = properties.containsKey("producer.transactional.id");
        if (transactional) {
            producer.initTransactions();
        }
        admin = Admin.create(Map.of("bootstrap.servers", properties.get("producer.bootstrap.servers")));
        topics = new HashSet<>(admin.listTopics().names().get());
        engine = DebeziumEngine.create(ChangeEventFormat.of(Connect.class))
                .using(properties)
                .using((success, message, error) -> {
                    if (!success) {
                        fail(new IllegalStateException(message, error));
                    }
                })
                .notifying(this)
                .build();
        new Thread(engine).start();
    }

    @Override
    public void handleBatch(
            List<RecordChangeEvent<SourceRecord>> batch,
            DebeziumEngine.RecordCommitter<RecordChangeEvent<SourceRecord>> committer)
            throws InterruptedException {
        if (batch.isEmpty()) {
            return;
        }
        if (sent == 0) {
            startNanos = System.nanoTime();
            startCpuNanos = cpuNanos();
        }
        // A transaction for each batch is what Kafka Connect's exactly-once mode does by default.
        if (transactional) {
            producer.beginTransaction();
        }
        for (var event : batch) {
            send(event.record());
            if (++sent == expected) {
                producer.flush();
                double seconds = (System.nanoTime() - startNanos) / 1e9;
                System.out.println("drained " + seconds + " " + (cpuNanos() - startCpuNanos) / 1e9);
            }
        }
        if (transactional) {
            producer.commitTransaction();
        }
        // An offset may be stored only once the broker has all that came before it.
        if (System.nanoTime() - committedNanos > COMMIT_INTERVAL_NANOS) {
            producer.flush();
            committer.markProcessed(batch.get(batch.size() - 1));
            committer.markBatchFinished();
            committedNanos = System.nanoTime();
        }
    }

    private void send(SourceRecord change) throws InterruptedException {
        String topic = change.topic();
        if (topics.add(topic)) {
            try {
                admin.createTopics(List.of(new NewTopic(topic, Optional.empty(), Optional.empty()))).all().get();
            } catch (ExecutionException error) {
                if (!(error.getCause() instanceof TopicExistsException)) {
                    fail(error);
                }
            }
        }
        var record = new ProducerRecord<>(
                topic,
                change.kafkaPartition(),
                keys.fromConnectData(topic, change.keySchema(), change.key()),
                values.fromConnectData(topic, change.valueSchema(), change.value()));
        for (var header : change.headers()) {
            byte[] value = headers.fromConnectHeader(topic, header.key(), header.schema(), header.value());
            record.headers().add(header.key(), value);
        }
        producer.send(record, (metadata, error) -> {
            if (error != null) {
                fail(error);
            }
        });
    }

    private void close() throws Exception {
        engine.close();
        producer.close();
        admin.close();
        // The next job does not pay for this one's garbage.
        System.gc();
    }

    private static Map<String, Object> under(String prefix, Properties properties) {
        var found = new HashMap<String, Object>();
        for (String name : properties.stringPropertyNames()) {
            if (name.startsWith(prefix)) {
                found.put(name.substring(prefix.length()), properties.getProperty(name));
            }
        }
        return found;
    }

    private static long cpuNanos() {
        return ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos();
    }

    private static void fail(Throwable error) {
        error.printStackTrace();
        Runtime.getRuntime().halt(1);
    }
}
