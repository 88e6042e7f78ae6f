import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.PrintStream;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.TopicCollection;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.apache.kafka.common.utils.Exit;

/** Runs Kafka's Java client and tools against an address, and prints what each scenario saw. */
public class Scenarios {
    static final Duration BRIEFLY = Duration.ofMillis(10);
    static final String PATIENCE_MS = "30000";
    static String address, secureAddress, caFile, user, password;
    static Admin admin;

    interface Scenario {
        Object run(String name) throws Exception;
    }

    public static void main(String[] arguments) throws Exception {
        address = arguments[0];
        secureAddress = arguments[1];
        caFile = arguments[2];
        user = arguments[3];
        password = arguments[4];
        admin = Admin.create(settings(Map.of()));
        for (String compression : List.of("none", "gzip", "snappy", "lz4", "zstd")) {
            report(compression, name -> roundTrip(name, compression));
        }
        report("time", Scenarios::time);
        report("rebalance", Scenarios::rebalance);
        report("commit", Scenarios::commit);
        report("topics", Scenarios::topics);
        report("login", Scenarios::login);
        report("tools", Scenarios::tools);
        admin.close();
    }

    static void report(String title, Scenario scenario) {
        String name = "java-" + UUID.randomUUID();
        System.out.println("> " + title + ": " + outcome(() -> scenario.run(name)).toString().replace(name, "NAME"));
    }

    static Object outcome(Callable<Object> action) {
        try {
            return action.call();
        } catch (Throwable error) {
            error.printStackTrace();
            return (error instanceof ExecutionException ? error.getCause() : error).getClass().getSimpleName();
        }
    }

    static Object roundTrip(String name, String compression) throws Exception {
        create(name, 1);
        List<String> sent = new ArrayList<>(), received = new ArrayList<>();
        List<Future<RecordMetadata>> answers = new ArrayList<>();
        try (var producer = producer(Map.of("compression.type", compression, "batch.size", 100_000))) {
            for (int n = 0; n < 2000; n++) {
                var record = new ProducerRecord<>(name, n % 2 == 0 ? null : "k" + n, "text ".repeat(n % 50));
                record.headers().add("n", new byte[] {(byte) n});
                answers.add(producer.send(record));
                sent.add(n + " " + record.key() + record.value() + (byte) n);
            }
        }
        try (var consumer = consumer(Map.of())) {
            consumer.assign(List.of(new TopicPartition(name, 0)));
            for (var record : take(consumer, sent.size())) {
                received.add(record.offset() + " " + record.key() + record.value() + record.headers().lastHeader("n").value()[0]);
            }
        }
        return List.of(answers.get(1999).get().offset(), sent.equals(received));
    }

    static Object time(String name) throws Exception {
        var partition = create(name, 1);
        long start = System.currentTimeMillis() - 60_000;
        try (var producer = producer(Map.of()); var consumer = consumer(Map.of())) {
            for (long after : List.of(0, 100, 200)) {
                producer.send(new ProducerRecord<>(name, 0, start + after, "k", "v")).get();
            }
            var found = consumer.offsetsForTimes(Map.of(partition, start + 50)).get(partition);
            var none = consumer.offsetsForTimes(Map.of(partition, start + 201)).get(partition);
            return Arrays.asList(found.offset(), found.timestamp() - start, none, consumer.endOffsets(List.of(partition)));
        }
    }

    static Object rebalance(String name) throws Exception {
        create(name, 4);
        List<Integer> shares = new ArrayList<>();
        try (var first = consumer(Map.of("group.id", name))) {
            first.subscribe(List.of(name));
            shares.add(settle(List.of(first), 4));
            try (var second = consumer(Map.of("group.id", name))) {
                second.subscribe(List.of(name));
                shares.add(settle(List.of(first, second), 2));
                shares.add(admin.describeConsumerGroups(List.of(name)).all().get().get(name).members().size());
            }
            shares.add(settle(List.of(first), 4));
        }
        return shares;
    }

    static Object commit(String name) throws Exception {
        var partition = create(name, 1);
        try (var producer = producer(Map.of())) {
            List.of("a", "b", "c").forEach(value -> producer.send(new ProducerRecord<>(name, value)));
        }
        try (var consumer = consumer(Map.of("group.id", name))) {
            consumer.subscribe(List.of(name));
            take(consumer, 3);
            consumer.commitSync(Map.of(partition, new OffsetAndMetadata(2, "note")));
        }
        List<Object> seen = new ArrayList<>();
        try (var consumer = consumer(Map.of("group.id", name, "isolation.level", "read_committed"))) {
            consumer.subscribe(List.of(name));
            seen.add(take(consumer, 1).get(0).value());
            seen.add(consumer.committed(Set.of(partition)).get(partition).metadata());
            seen.add(outcome(() -> admin.deleteConsumerGroupOffsets(name, Set.of(partition)).all().get()));
        }
        admin.deleteConsumerGroupOffsets(name, Set.of(partition)).all().get();
        seen.add(admin.listConsumerGroupOffsets(name).partitionsToOffsetAndMetadata().get());
        return seen;
    }

    static Object topics(String name) throws Exception {
        create(name, 3);
        var topic = admin.describeTopics(List.of(name)).allTopicNames().get().get(name);
        var byId = TopicCollection.ofTopicIds(List.of(topic.topicId()));
        List<Object> seen = new ArrayList<>(List.of(topic.partitions().size(), admin.describeCluster().nodes().get().size()));
        seen.add(admin.describeTopics(byId).allTopicIds().get().get(topic.topicId()).name());
        seen.add(outcome(() -> create(name, 1)));
        admin.deleteTopics(byId).all().get();
        until(() -> !admin.listTopics().names().get().contains(name));
        seen.add(outcome(() -> admin.describeTopics(List.of(name)).allTopicNames().get()));
        return seen;
    }

    static Object login(String name) {
        List<Object> seen = new ArrayList<>();
        for (String tried : List.of(password, "wrong")) {
            String module = "org.apache.kafka.common.security.plain.PlainLoginModule required username=\"%s\" password=\"%s\";";
            try (var producer = producer(Map.of(
                    "bootstrap.servers", secureAddress,
                    "security.protocol", "SASL_SSL",
                    "ssl.truststore.type", "PEM",
                    "ssl.truststore.location", caFile,
                    "sasl.mechanism", "PLAIN",
                    "sasl.jaas.config", module.formatted(user, tried)))) {
                seen.add(outcome(() -> producer.send(new ProducerRecord<>(name, "secret")).get().offset()));
            }
        }
        return seen;
    }

    static Object tools(String name) throws Exception {
        Exit.setExitProcedure((status, message) -> {});
        String groups = "consumer.group.ConsumerGroupCommand";
        List<Object> seen = new ArrayList<>();
        seen.add(tool("TopicCommand", "--create", "--topic", name, "--config", "retention.ms=60000"));
        awaitLeaders(name, 1);
        seen.add(tool("TopicCommand", "--describe", "--topic", name).matches(".*PartitionCount: 1 .*retention.ms=60000.*"));
        System.setIn(new ByteArrayInputStream("one\ntwo\n".getBytes()));
        tool("ConsoleProducer", "--topic", name, "--request-timeout-ms", PATIENCE_MS);
        seen.add(tool("consumer.ConsoleConsumer", "--topic", name, "--group", name, "--from-beginning", "--max-messages", "2"));
        seen.add(tool("GetOffsetShell", "--topic", name));
        tool(groups, "--timeout", PATIENCE_MS, "--group", name, "--topic", name, "--reset-offsets", "--shift-by", "-1", "--execute");
        seen.add(tool(groups, "--timeout", PATIENCE_MS, "--group", name, "--describe").replaceFirst(".*CLIENT-ID ", ""));
        return seen;
    }

    static String tool(String name, String... arguments) throws Exception {
        List<String> all = new ArrayList<>(List.of("--bootstrap-server", address));
        all.addAll(List.of(arguments));
        PrintStream usual = System.out;
        var printed = new ByteArrayOutputStream();
        System.setOut(new PrintStream(printed, true));
        try {
            var main = Class.forName("org.apache.kafka.tools." + name).getMethod("main", String[].class);
            main.invoke(null, (Object) all.toArray(String[]::new));
        } finally {
            System.setOut(usual);
        }
        return printed.toString().strip().replaceAll("\\s+", " ");
    }

    static TopicPartition create(String name, int partitions) throws Exception {
        admin.createTopics(List.of(new NewTopic(name, partitions, (short) 1))).all().get();
        awaitLeaders(name, partitions);
        return new TopicPartition(name, 0);
    }

    /** Kafka lists a topic before it takes writes for it. The admin client asks again until a leader answers. */
    static void awaitLeaders(String name, int partitions) throws Exception {
        until(() -> admin.listTopics().names().get().contains(name));
        for (int number = 0; number < partitions; number++) {
            admin.listOffsets(Map.of(new TopicPartition(name, number), OffsetSpec.latest())).all().get();
        }
    }

    static int settle(List<KafkaConsumer<String, String>> members, int share) throws Exception {
        until(() -> {
            members.forEach(member -> member.poll(BRIEFLY));
            return members.stream().allMatch(member -> member.assignment().size() == share);
        });
        return members.get(0).assignment().size();
    }

    static List<ConsumerRecord<String, String>> take(KafkaConsumer<String, String> consumer, int count) throws Exception {
        List<ConsumerRecord<String, String>> records = new ArrayList<>();
        until(() -> {
            consumer.poll(BRIEFLY).forEach(records::add);
            return records.size() >= count;
        });
        return records;
    }

    static void until(Callable<Boolean> condition) throws Exception {
        long deadline = System.currentTimeMillis() + 60_000;
        while (!condition.call()) {
            if (System.currentTimeMillis() > deadline) {
                throw new IllegalStateException("it never happened");
            }
        }
    }

    static KafkaProducer<String, String> producer(Map<String, Object> changes) {
        return new KafkaProducer<>(settings(changes), new StringSerializer(), new StringSerializer());
    }

    static KafkaConsumer<String, String> consumer(Map<String, Object> changes) {
        var settings = settings(changes);
        settings.putAll(Map.of(
                "auto.offset.reset", "earliest", "enable.auto.commit", false, "heartbeat.interval.ms", 50, "fetch.max.wait.ms", 20));
        settings.put("session.timeout.ms", 120_000);  // So that no scenario mistakes a member's expiry for its leaving.
        return new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
    }

    static Map<String, Object> settings(Map<String, Object> changes) {
        Map<String, Object> settings = new HashMap<>(Map.of("bootstrap.servers", address, "retry.backoff.ms", 20));
        settings.putAll(changes);
        return settings;
    }
}
