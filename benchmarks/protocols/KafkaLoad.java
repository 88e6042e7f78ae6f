import java.time.Duration;
import java.util.*;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.IntStream;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** For each line of its input, fills a new topic, reads it back, and prints the two rates in messages a second. */
public class KafkaLoad {
    public static void main(String[] arguments) throws Exception {
        for (Scanner input = new Scanner(System.in); input.hasNext(); ) {
            String address = input.next(), topic = "load-" + UUID.randomUUID();
            int count = input.nextInt(), valueBytes = input.nextInt(), partitions = input.nextInt();
            boolean isKeyed = input.nextBoolean(), hasHeader = input.nextBoolean();
            String compression = input.next(), flushMessages = input.next();
            try (Admin admin = Admin.create(Map.of("bootstrap.servers", address))) {
                var created = new NewTopic(topic, partitions, (short) 1).configs(Map.of("flush.messages", flushMessages));
                admin.createTopics(List.of(created)).all().get();
                Thread.sleep(200); // Kafka opens a topic's files only after it has answered.
                double produced = produce(address, topic, count, values(valueBytes), isKeyed, hasHeader, compression);
                System.out.println(produced + " " + fetch(address, topic, count, partitions));
                admin.deleteTopics(List.of(topic)).all().get();
            }
        }
    }

    static byte[][] values(int size) {
        Random random = new Random(1);
        byte[][] values = new byte[1000][size];
        for (byte[] value : values) {
            for (int at = 0; at < size; at++) {
                value[at] = (byte) ('a' + random.nextInt(26));
            }
        }
        return values;
    }

    static double produce(
            String address, String topic, int count, byte[][] values, boolean isKeyed, boolean hasHeader, String compression) {
        Map<String, Object> settings = Map.of("bootstrap.servers", address, "compression.type", compression);
        AtomicInteger acknowledged = new AtomicInteger();
        Callback counting = (stored, error) -> acknowledged.addAndGet(error == null ? 1 : 0);
        try (var producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer())) {
            producer.partitionsFor(topic);
            long start = System.nanoTime();
            for (int n = 0; n < count; n++) {
                byte[] key = isKeyed ? Integer.toString(n).getBytes() : null;
                var record = new ProducerRecord<>(topic, key, values[n % values.length]);
                if (hasHeader) {
                    record.headers().add("trace", Integer.toHexString(n).getBytes());
                }
                producer.send(record, counting);
            }
            producer.flush();
            return rate(acknowledged.get(), count, start);
        }
    }

    static double fetch(String address, String topic, int count, int partitions) {
        Map<String, Object> settings = Map.of("bootstrap.servers", address, "auto.offset.reset", "earliest");
        try (var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            var all = IntStream.range(0, partitions).mapToObj(number -> new TopicPartition(topic, number)).toList();
            consumer.assign(all);
            all.forEach(consumer::position);
            long start = System.nanoTime();
            int received = 0;
            while (received < count && System.nanoTime() - start < 120e9) {
                received += consumer.poll(Duration.ofSeconds(1)).count();
            }
            return rate(received, count, start);
        }
    }

    static double rate(int done, int count, long start) {
        if (done != count) {
            throw new IllegalStateException(done + " messages of " + count);
        }
        return count * 1e9 / (System.nanoTime() - start);
    }
}
