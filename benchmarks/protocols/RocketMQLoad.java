import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.atomic.*;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;

/** For each line "ADDRESS SECONDS THREADS IN_FLIGHT BATCH BYTES", prints the messages acknowledged per second. */
public class RocketMQLoad {
    private static final Map<String, DefaultMQProducer> producers = new HashMap<>();
    private static final AtomicLong keys = new AtomicLong();

    public static void main(String[] unused) {
        try (Scanner cases = new Scanner(System.in)) {
            while (cases.hasNext()) {
                DefaultMQProducer producer = producerFor(cases.next());
                double seconds = Double.parseDouble(cases.next());
                System.out.println(rate(producer, seconds, cases.nextInt(), cases.nextInt(), cases.nextInt(), cases.nextInt()));
            }
        } catch (Exception fault) {
            fault.printStackTrace();
        }
        Runtime.getRuntime().halt(0);
    }

    private static DefaultMQProducer producerFor(String address) throws Exception {
        if (!producers.containsKey(address)) {
            DefaultMQAdminExt admin = new DefaultMQAdminExt(20_000);
            admin.setNamesrvAddr(address);
            admin.start();
            while (admin.examineBrokerClusterInfo().getBrokerAddrTable().isEmpty()) Thread.sleep(100);
            String broker = admin.examineBrokerClusterInfo().getBrokerAddrTable().values().iterator().next().selectBrokerAddr();
            admin.createAndUpdateTopicConfig(broker, new TopicConfig("load", 4, 4));
            admin.shutdown();
            DefaultMQProducer producer = new DefaultMQProducer("load");
            producer.setNamesrvAddr(address);
            producer.setInstanceName("load" + producers.size());
            producer.setSendMsgTimeout(30_000);
            producer.start();
            producers.put(address, producer);
        }
        return producers.get(address);
    }

    /** With `inFlight` above 0, sends are asynchronous. One that fails does not count. */
    private static double rate(DefaultMQProducer producer, double seconds, int threads, int inFlight, int batch, int bytes)
            throws Exception {
        byte[] body = new byte[bytes];
        new Random(1).nextBytes(body);
        LongAdder stored = new LongAdder();
        Semaphore room = new Semaphore(inFlight);
        SendCallback count = new SendCallback() {
            public void onSuccess(SendResult result) {
                if (result.getSendStatus() == SendStatus.SEND_OK) stored.add(batch);
                if (inFlight > 0) room.release();
            }

            public void onException(Throwable fault) {
                room.release();
            }
        };
        long began = System.nanoTime(), end = began + (long) (seconds * 1e9);
        Callable<Void> sender = () -> {
            while (System.nanoTime() < end) {
                List<Message> messages = new ArrayList<>();
                for (int i = 0; i < batch; i++) messages.add(new Message("load", "paid", "order-" + keys.incrementAndGet(), body));
                if (inFlight > 0) {
                    room.acquire();
                    producer.send(messages.get(0), count);
                } else {
                    count.onSuccess(batch == 1 ? producer.send(messages.get(0)) : producer.send(messages));
                }
            }
            return null;
        };
        ExecutorService pool = Executors.newFixedThreadPool(threads);
        for (Future<Void> done : pool.invokeAll(Collections.nCopies(threads, sender))) done.get();
        room.acquire(inFlight);
        pool.shutdown();
        return stored.sum() * 1e9 / (System.nanoTime() - began);
    }
}
